"""The default fit on real scores that were cut, sorted or copied as people's often are."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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


REGIMES: dict[tuple[str, str], Callable[[Logits], Any]] = {
    ("5,000 rows", "Temperature"): lambda d: [_over_temperature(d, torch.arange(len(d.val)))],
    ("200 rows", "Temperature"): lambda d: [_over_temperature(d, _some(d, 200)) for _ in range(3)],
    ("30 rows", "The worse of raw and a full fit's temperature"): _thirty_rows,
    ("Half the classes absent", "Temperature"): _half_absent,
    ("Sorted", "Unsorted"): _sorted_rows,
    ("Sorted shards", "Unsorted"): _sorted_shards,
    ("Runs of near copies", "The originals' temperature"): lambda d: _copied(d, False, _BLUR),
    ("Shuffled copies", "The originals' temperature"): lambda d: _copied(d, True, 0),
    ("Near copies in `groups`", "The originals' temperature"): lambda d: _copied(
        d, True, _BLUR, True
    ),
    ("One score, few positives", "Platt"): _few_positives,
    ("One score, 40 to 200 rows", "Platt"): lambda d: _halves(d, (40, 100, 200), False),
    ("One score from 0 to 100", "Platt"): lambda d: _halves(d, (100, 200, 1000), True),
}


def regimes(device: torch.device, logits: Path) -> Iterator[Record]:
    files = [
        data._replace(val=data.val[:_MOST_ROWS], val_labels=data.val_labels[:_MOST_ROWS])
        for data in calibration.ordinary_logits(logits)
    ]
    for (name, rival), run in REGIMES.items() if files else ():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Every|The logits do no better")
            ratios = [ratio for data in files for ratio in run(data)]
        mean, worst = round(statistics.geometric_mean(ratios), 4), round(max(ratios), 4)
        yield {"regime": name, "rival": rival, "fits": len(ratios), "mean": mean, "worst": worst}


def regimes_table(records: list[Record]) -> str:
    rows = [[r["regime"], r["rival"], f"{r['mean']:.3f}", f"{r['worst']:.3f}"] for r in records]
    return tables.markdown(["Rows", "Rival", "Mean", "Worst"], rows)
