"""The default fit on real scores that were cut, sorted or copied as people's often are."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.calibration import _SigmoidCalibration
from torch import Tensor

import order_calib as oc
from benchmarks import calibration, tables
from benchmarks.calibration import Logits
from benchmarks.measure import Record

CPU_ONLY = True
_MOST_ROWS, _ORIGINALS, _COPIES = 5000, 400, 20
# A near copy has this share of the scores' spread as noise. Deeper scores are left out of that.
_BLUR, _DEEPEST = 0.05, 30
# Thirty rows cannot show that a loss is under this.
_LEAST_SHOWN = 0.15


def _nll(data: Logits, x: Tensor, labels: Tensor, **options: Any) -> float:
    return oc.metrics.nll(oc.fit(x, labels, **options)(data.test), data.test_labels)


def _over_temperature(data: Logits, rows: Tensor) -> float:
    chosen = data.val[rows], data.val_labels[rows]
    return _nll(data, *chosen) / _nll(data, *chosen, method="temperature")


def _some(data: Logits, count: int) -> Tensor:
    return torch.randperm(len(data.val))[:count]


def _reordered(data: Logits, keys: Tensor) -> float:
    rows = keys.argsort(stable=True)
    return _nll(data, data.val[rows], data.val_labels[rows]) / _nll(data, *data[1:3])


def _copied(data: Logits, shuffled: bool, blur: float, named: bool = False) -> Iterator[float]:
    originals = _some(data, _ORIGINALS)
    rows = originals.repeat_interleave(_COPIES)
    rows = rows[torch.randperm(len(rows))] if shuffled else rows
    x = data.val[rows]
    x = x + blur * x.clamp(min=x.max() - _DEEPEST).std() * torch.randn_like(x)
    rival = _nll(data, data.val[originals], data.val_labels[originals], method="temperature")
    yield _nll(data, x, data.val_labels[rows], groups=rows if named else None) / rival


def _thirty_rows(data: Logits) -> Iterator[float]:
    raw = oc.metrics.nll(data.test, data.test_labels)
    rival = max(raw, _nll(data, *data[1:3], method="temperature"), _LEAST_SHOWN)
    for rows in (_some(data, 30) for _ in range(8)):
        yield _nll(data, data.val[rows], data.val_labels[rows]) / rival


def _sorted_rows(data: Logits) -> Iterator[float]:
    yield _reordered(data, data.val_labels)
    yield _reordered(data, data.val.softmax(1).amax(1))


def _sorted_shards(data: Logits) -> Iterator[float]:
    rows, width = data.val.shape
    for shards in (3, 8):
        yield _reordered(data, torch.arange(rows) * shards // rows * width + data.val_labels)


def _half_absent(data: Logits) -> Iterator[float]:
    if (width := data.val.shape[1]) >= 10:
        yield _over_temperature(data, data.val_labels < width // 2)


def _over_platt(data: Logits, positive: Tensor, rows: Tensor, percent: bool = False) -> float:
    """For a detector of the classes that are `positive`."""

    def score(x: Tensor) -> Tensor:
        odds = x[:, positive].logsumexp(1) - x[:, ~positive].logsumexp(1)
        return 100 * odds.sigmoid() if percent else odds

    z, labels = score(data.val[rows]), positive[data.val_labels[rows]]
    new, answers = score(data.test), positive[data.test_labels]
    platt = _SigmoidCalibration().fit(z.double().numpy(), labels.long().numpy())
    rival = oc.metrics.nll(-(platt.a_ * new + platt.b_), answers, probabilities=False)
    return oc.metrics.nll(oc.fit(z, labels)(new), answers, probabilities=False) / rival


def _few_positives(data: Logits) -> Iterator[float]:
    classes = torch.arange(data.val.shape[1])
    for chosen in torch.randperm(len(classes))[:6] if len(classes) >= 20 else ():
        if (data.val_labels[rows := _some(data, 600)] == chosen).sum() >= 2:
            yield _over_platt(data, classes == chosen, rows)


def _halves(data: Logits, counts: tuple[int, ...], percent: bool) -> Iterator[float]:
    positive = torch.arange(data.val.shape[1]) >= data.val.shape[1] // 2
    return (_over_platt(data, positive, _some(data, count), percent) for count in counts)


def _accurate_detector(data: Logits) -> Iterator[float]:
    """Made-up scores that are calibrated already, and are wrong once in 160 or 700 rows."""

    def drawn(rows: int, distance: float) -> tuple[Tensor, Tensor]:
        labels = torch.randint(2, (rows,))
        return 2 * distance * (torch.randn(rows) + distance * (2 * labels - 1)), labels

    for rows, distance in ((100, 2.5), (300, 3), (1000, 3)):
        made_up = Logits(data.name, *drawn(0, distance), *drawn(50_000, distance))
        # One draw may hold no wrong row, so a ratio is of the losses of three.
        draws = [drawn(rows, distance) for _ in range(3)]
        ours = sum(_nll(made_up, *draw) for draw in draws)
        yield ours / sum(_nll(made_up, *draw, method="temperature") for draw in draws)


def _few_rows_in_pairs(data: Logits) -> Iterator[float]:
    for count in (30, 30, 50, 50):
        rows = _some(data, count)
        chosen = data.val[rows], data.val_labels[rows]
        yield _nll(data, *chosen, groups=torch.arange(count) // 2) / _nll(data, *chosen)


def _right_answer_first(data: Logits) -> Iterator[float]:
    """As in retrieval. Two columns are left out, since their curve sees which one leads."""
    width = data.val.shape[1]
    if width > 2:
        turned = data.val.gather(1, (data.val_labels[:, None] + torch.arange(width)) % width)
        ours = _nll(data, turned, torch.zeros_like(data.val_labels), method="oi")
        yield ours / _nll(data, data.val, data.val_labels, method="oi")


class Regime(NamedTuple):
    rival: str
    # The most that the geometric mean of its ratios may be, and the most that any may be.
    limits: tuple[float, float]
    ratios: Callable[[Logits], Iterable[float]]


_ORIGINALS_TEMPERATURE = "The originals' temperature"
REGIMES = {
    "5,000 rows": Regime(
        "Temperature", (0.935, 1.005), lambda d: [_over_temperature(d, torch.arange(len(d.val)))]
    ),
    "200 rows": Regime(
        "Temperature",
        (0.975, 1.06),
        lambda d: [_over_temperature(d, _some(d, 200)) for _ in range(3)],
    ),
    "30 rows": Regime("The worse of raw and a full fit's temperature", (0.9, 1.5), _thirty_rows),
    "30 to 50 rows, in `groups` of two": Regime("No groups", (1.02, 1.3), _few_rows_in_pairs),
    "Half the classes absent": Regime("Temperature", (1.0, 1.1), _half_absent),
    "The right answer first, with `oi`": Regime("As given", (1.005, 1.02), _right_answer_first),
    "Sorted": Regime("Unsorted", (1.005, 1.02), _sorted_rows),
    "Sorted shards": Regime("Unsorted", (1.005, 1.02), _sorted_shards),
    "Runs of near copies": Regime(
        _ORIGINALS_TEMPERATURE, (0.98, 1.04), lambda d: _copied(d, False, _BLUR)
    ),
    "Shuffled copies": Regime(_ORIGINALS_TEMPERATURE, (0.98, 1.04), lambda d: _copied(d, True, 0)),
    "Near copies in `groups`": Regime(
        _ORIGINALS_TEMPERATURE, (0.98, 1.06), lambda d: _copied(d, True, _BLUR, True)
    ),
    "One score, few positives": Regime("Platt", (0.92, 1.3), _few_positives),
    "One score, 40 to 200 rows": Regime(
        "Platt", (0.96, 1.3), lambda d: _halves(d, (40, 100, 200), False)
    ),
    "One score from 0 to 100": Regime(
        "Platt", (1.005, 1.3), lambda d: _halves(d, (100, 200, 1000), True)
    ),
    "One score, rarely wrong": Regime("Temperature", (1.2, 1.6), _accurate_detector),
}


def regimes(device: torch.device, logits: Path) -> Iterator[Record]:
    files = [
        data._replace(val=data.val[:_MOST_ROWS], val_labels=data.val_labels[:_MOST_ROWS])
        for data in calibration.ordinary_logits(logits)
    ]
    for name, (rival, _, run) in REGIMES.items() if files else ():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Every|The logits do no better")
            ratios = [ratio for data in files for ratio in run(data)]
        mean, worst = round(statistics.geometric_mean(ratios), 4), round(max(ratios), 4)
        yield {"regime": name, "rival": rival, "fits": len(ratios), "mean": mean, "worst": worst}


def regimes_table(records: list[Record]) -> str:
    """The results keep each regime and rival under a short name, which this spells out."""
    in_full = {
        "5,000 rows": "Up to 5,000 rows",
        "Half the classes absent": "Only the rows of half the classes",
        "The right answer first, with `oi`": (
            'Classes reordered so that every label is 0, with `method="oi"`'
        ),
        "Sorted": "Sorted by label, or by confidence",
        "Sorted shards": "In 3 or 8 parts, each sorted by label",
        "Runs of near copies": "Noisy copies, next to each other",
        "Shuffled copies": "Exact copies, shuffled",
        "Near copies in `groups`": "Noisy copies, shuffled, with `groups`",
        "One score from 0 to 100": "One score, given as a percentage",
        "One score, rarely wrong": "One made-up score, already calibrated and rarely wrong",
        "Temperature": "Temperature scaling",
        "The worse of raw and a full fit's temperature": (
            "The highest of three NLLs: the raw scores', that of temperature scaling fitted on "
            f"all rows, and {_LEAST_SHOWN}"
        ),
        "No groups": "The same fit without `groups`",
        "As given": "The same fit with the classes in their own order",
        "Unsorted": "The same fit on unsorted rows",
        _ORIGINALS_TEMPERATURE: f"Temperature scaling on the {_ORIGINALS} original rows",
        "Platt": "Platt scaling",
    }
    rows = [
        [
            *(in_full.get(name, name) for name in (r["regime"], r["rival"])),
            f"{r['mean']:.3f}",
            f"{r['worst']:.3f}",
        ]
        for r in records
    ]
    return tables.markdown(["Calibration rows", "Rival", "Mean", "Worst"], rows)
