"""`adapt` and the thresholds, on the test splits of real classifiers."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor

import order_calib as oc
from benchmarks import calibration, tables
from benchmarks.measure import Record, peak_bytes
from benchmarks.serving import synthetic

CPU_ONLY = True
_SHIFTS, _SERVED_ROWS = 10, 5000
_DRAWS, _COVERAGE, _COVERAGE_ROWS, _ERROR_ROWS = 200, 0.9, 100, 1000
# Each file's promised error is this share of its error on all rows, but for those named here.
_SHARE_OF_ERRORS, _ERRORS = 0.5, {"cifar10_densenet40": 0.03}
_RARE_SHIFTS, _DETECTOR_ROWS, _EM_STEPS = ((0.02, 0.005), (0.01, 0.04)), 20_000, 500
_WEAK_FILE, _FEW_ROWS, _FEW_DRAWS = "mmlu_llama13b", 200, 20
_IMAGE_COUNTS, _PIXELS, _PIXEL_ERROR = (50, 400), 100, 0.1
_SKEWED_FILE = "credit_forest"


def adapting(device: torch.device, logits: Path) -> Iterator[Record]:
    """The NLL over the unadapted one's, under proportions from a flat Dirichlet and under none."""
    for data in calibration.ordinary_logits(logits):
        torch.manual_seed(0)
        calibrator, width = oc.fit(data.val, data.val_labels), data.val.shape[1]
        counts = data.test_labels.bincount(minlength=width)

        def ratio(
            rows: Tensor, shares: Tensor | None, data: Any = data, fit: Any = calibrator
        ) -> float:
            x, labels = data.test[rows], data.test_labels[rows]
            adapted = oc.adapt(fit, scores=x) if shares is None else oc.adapt(fit, shares)
            return oc.metrics.nll(adapted(x), labels) / oc.metrics.nll(fit(x), labels)

        known, estimated = [], []
        for shares in torch.distributions.Dirichlet(torch.ones(width)).sample((_SHIFTS,)):
            rows = (shares / counts)[data.test_labels].multinomial(_SERVED_ROWS, replacement=True)
            known.append(ratio(rows, shares))
            estimated.append(ratio(rows, None))
        yield {
            "file": data.name,
            "known": round(statistics.geometric_mean(known), 4),
            "estimated": round(statistics.geometric_mean(estimated), 4),
            "no_shift": round(ratio(torch.randperm(len(data.test))[:_SERVED_ROWS], None), 4),
        }


def adapting_table(records: list[Record]) -> str:
    titles = {"known": "Known", "estimated": "Estimated", "no_shift": "Estimated, with no shift"}
    columns = {title: [r[key] for r in records] for key, title in titles.items()}
    rows = [
        [title, f"{statistics.geometric_mean(ratios):.3f}", f"{max(ratios):.3f}"]
        for title, ratios in columns.items()
    ]
    return tables.markdown(["Proportions", "Mean", "Worst file"], rows)


class _Given(ClassifierMixin, BaseEstimator):
    """An estimator whose inputs are its probabilities."""

    def fit(self, p: Any, labels: Any) -> "_Given":
        self.classes_, self.n_features_in_ = torch.arange(p.shape[1]).numpy(), p.shape[1]
        return self

    def predict_proba(self, p: Any) -> Any:
        return p

    def predict(self, p: Any) -> Any:
        return p.argmax(1)


def _agreement_with_mapie(out: Tensor, labels: Tensor) -> float:
    """The share of rows whose sets are the same, from the same thousand held-out rows."""
    from mapie.classification import SplitConformalClassifier

    p, held = out.double().softmax(1).numpy(), slice(_ERROR_ROWS - 1)
    theirs = SplitConformalClassifier(_Given().fit(p, labels), _COVERAGE, "lac", prefit=True)
    sets = theirs.conformalize(p[held], labels[held].numpy()).predict_set(p)[1][..., 0]
    ours = p >= oc.thresholds.for_coverage(out[held], labels[held], _COVERAGE)
    return float((ours == sets).all(1).mean())


def _draws(rows: int, size: int) -> Tensor:
    """With replacement, so that the whole split is the population that they come from."""
    return torch.randint(rows, (_DRAWS, size), generator=torch.Generator().manual_seed(0))


def _sets(out: Tensor, labels: Tensor) -> tuple[float, float]:
    p, covered, sizes = out.softmax(1), [], []
    for rows in _draws(len(out), _COVERAGE_ROWS):
        sets = p >= oc.thresholds.for_coverage(out[rows], labels[rows], _COVERAGE)
        covered.append(float(sets.gather(1, labels[:, None]).double().mean()))
        sizes.append(float(sets.sum() / len(sets)))
    return round(statistics.mean(covered), 4), round(statistics.mean(sizes), 3)


def _answers(out: Tensor, labels: Tensor, error: float) -> tuple[float, float]:
    confidence, wrong, shares, broken = out.softmax(1).amax(1), out.argmax(1) != labels, [], 0
    for rows in _draws(len(out), _ERROR_ROWS):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These")
            answered = confidence >= oc.thresholds.for_error(out[rows], labels[rows], error)
        shares.append(float(answered.double().mean()))
        broken += bool(wrong[answered].sum() > error * answered.sum())
    return round(statistics.mean(shares), 4), broken / _DRAWS


def thresholds(device: torch.device, logits: Path) -> Iterator[Record]:
    for data in calibration.ordinary_logits(logits):
        calibrator, labels = oc.fit(data.val, data.val_labels), data.test_labels
        out, raw_error = calibrator(data.test), 1 - oc.metrics.accuracy(data.test, labels)
        outputs = {"raw": data.test, "temperature": data.test / calibrator.report.temperature}
        error = _ERRORS.get(data.name, round(_SHARE_OF_ERRORS * raw_error, 2))
        record = {"file": data.name, "error": error, "answers": _answers(out, labels, error)}
        record["sets"] = {name: _sets(x, labels) for name, x in (outputs | {"ours": out}).items()}
        if data.name in _ERRORS:
            record["same_sets_as_mapie"] = _agreement_with_mapie(out, labels)
        yield record


def thresholds_table(records: list[Record]) -> str:
    """The range over all files, and then the files that have an error of their own."""
    coverages = [r["sets"]["ours"][0] for r in records]
    raw, temperature, ours = (
        statistics.geometric_mean(r["sets"][name][1] for r in records)
        for name in records[0]["sets"]
    )
    lines = [
        f"- Across the files, the coverage is {min(coverages):.3f} to {max(coverages):.3f}. On "
        f"average, a list holds {raw:.2f} classes for raw scores, {temperature:.2f} for "
        f"temperature scaling and {ours:.2f} for `oc.fit`.",
        "- On the worst file, `for_error` breaks its promise in "
        f"{max(r['answers'][1] for r in records):.1%} of draws.",
    ]
    lines += [
        f"- On `{r['file']}`, `for_error` answers {r['answers'][0]:.0%} of rows at "
        f"`error={r['error']}`.\n"
        "- On that file, `for_coverage` gives the same list as the conformal prediction library "
        f"MAPIE for {r['same_sets_as_mapie']:.0%} of rows."
        for r in records
        if "same_sets_as_mapie" in r
    ]
    return "\n".join(lines)


def _detector(rows: int, share: float) -> tuple[Tensor, Tensor]:
    labels = (torch.rand(rows) < share).long()
    return 4 * (torch.randn(rows) + 2.5 * labels) - 3, labels


def _over_plain_em(before: float, after: float) -> float:
    """For a detector whose share of positives changes, with no shrinkage as the rival."""
    fit_scores, fit_labels = _detector(_DETECTOR_ROWS, before)
    z, labels = _detector(_DETECTOR_ROWS, after)
    calibrator = oc.fit(fit_scores, fit_labels)
    share = fit_labels.double().mean()
    evidence = calibrator(z) - share.logit()
    for _ in range(_EM_STEPS):
        share = (evidence + share.logit()).sigmoid().mean()
    ours = oc.metrics.nll(oc.adapt(calibrator, scores=z)(z), labels)
    return ours / oc.metrics.nll(evidence + share.logit(), labels)


def _loss_with_no_shift(data: calibration.Logits) -> float:
    rows = torch.randperm(len(data.val))[:_FEW_ROWS]
    calibrator = oc.fit(data.val[rows], data.val_labels[rows])
    adapted = oc.metrics.nll(oc.adapt(calibrator, scores=data.test)(data.test), data.test_labels)
    return adapted / oc.metrics.nll(calibrator(data.test), data.test_labels)


def _images(count: int, pixels: int) -> tuple[Tensor, Tensor]:
    """Each image has one label, and its pixels have nearly the same logits."""
    x = 6 * torch.randn(count, 1, 5)
    labels = x[:, 0].softmax(1).multinomial(1).expand(-1, pixels)
    return x + 0.5 * torch.randn(count, pixels, 5), labels


def _answers_on_images(count: int) -> tuple[float, float]:
    """The mean share of pixels that are answered, and the share of draws that break the promise."""
    x, labels = _images(200_000, 1)
    confidence, wrong = x.softmax(2).amax(2), x.argmax(2) != labels
    shares, broken = [], 0
    for _ in range(_DRAWS):
        answered = confidence >= oc.thresholds.for_error(*_images(count, _PIXELS), _PIXEL_ERROR)
        shares.append(float(answered.double().mean()))
        broken += bool(wrong[answered].sum() > _PIXEL_ERROR * answered.sum())
    return round(statistics.mean(shares), 4), broken / _DRAWS


def _positives_covered(data: calibration.Logits, per_class: bool) -> float:
    out, labels = oc.fit(data.val, data.val_labels)(data.test), data.test_labels
    of_positives, covered = out.softmax(1)[labels == 1], []
    for rows in _draws(len(out), _ERROR_ROWS):
        threshold = oc.thresholds.for_coverage(out[rows], labels[rows], per_class=per_class)
        covered.append(float((of_positives >= threshold)[:, 1].double().mean()))
    return round(statistics.mean(covered), 4)


def hard_decisions(device: torch.device, logits: Path) -> Iterator[Record]:
    """Rare classes, a weak classifier, and rows that are not independent."""
    files = {data.name: data for data in calibration.ordinary_logits(logits)}
    if not files.keys() >= {_WEAK_FILE, _SKEWED_FILE}:
        return
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These|The logits do no better")
        draws = range(_FEW_DRAWS)
        record = {
            "over_em": [round(max(_over_plain_em(*s) for _ in draws), 4) for s in _RARE_SHIFTS],
            "weak": round(max(_loss_with_no_shift(files[_WEAK_FILE]) for _ in draws), 4),
            "images": [_answers_on_images(count) for count in _IMAGE_COUNTS],
            "positives": [_positives_covered(files[_SKEWED_FILE], each) for each in (False, True)],
        }
    yield record


def hard_decisions_table(records: list[Record]) -> str:
    (record,) = records
    lines = [
        f"- When a made-up detector's positives go from {before:.1%} to {after:.1%}, `adapt` has "
        f"at most {ratio:.3f} times the NLL of plain EM, in {_FEW_DRAWS} draws of "
        f"{_DETECTOR_ROWS:,} rows."
        for (before, after), ratio in zip(_RARE_SHIFTS, record["over_em"], strict=True)
    ]
    lines.append(
        f"- `{_WEAK_FILE}` is a weak classifier. With a fit on {_FEW_ROWS} of its rows and no "
        f"change in the proportions, `adapt` has at most {record['weak']:.3f} times the unadapted "
        f"NLL, in {_FEW_DRAWS} draws."
    )
    lines += [
        f"- On {count} made-up images, each of {_PIXELS} nearly equal pixels, `for_error` at "
        f"`error={_PIXEL_ERROR}` answers {answered:.0%} of pixels. It breaks its promise in "
        f"{broken:.1%} of {_DRAWS} draws."
        for count, (answered, broken) in zip(_IMAGE_COUNTS, record["images"], strict=True)
    ]
    together, apart = record["positives"]
    lines.append(
        f"- On `{_SKEWED_FILE}` at a coverage of {_COVERAGE}, the list holds the true class for "
        f"only {together:.1%} of the positive rows. With `per_class=True`, it does for {apart:.1%}."
    )
    return "\n".join(lines)


def decision_cost(device: torch.device, logits: Path) -> Iterator[Record]:
    calibrator = oc.fit(*synthetic(5000, 10))
    for rows in (10**4, 10**5, 10**6):
        x, labels = synthetic(rows, 10, seed=1)
        calls: dict[str, Callable[[], Any]] = {
            "adapt": lambda x=x: oc.adapt(calibrator, scores=x),
            "for_coverage": lambda x=x, y=labels: oc.thresholds.for_coverage(x, y),
            "for_error": lambda x=x, y=labels: oc.thresholds.for_error(x, y, 0.2),
        }
        for name, call in calls.items():
            memory, start = peak_bytes(call, device), time.perf_counter()
            call()
            seconds = round(time.perf_counter() - start, 4)
            yield {"call": name, "rows": rows, "seconds": seconds, "bytes": memory}


def decision_cost_table(records: list[Record]) -> str:
    cells: dict[str, list[str]] = {}
    for r in records:
        cost = f"{1000 * r['seconds']:.0f}/{tables.megabytes(r['bytes'])}"
        cells.setdefault(f"`{r['call']}`", []).append(cost)
    sizes = dict.fromkeys(f"{r['rows']:,}" for r in records)
    return tables.markdown(["Rows", *sizes], [[name, *row] for name, row in cells.items()])
