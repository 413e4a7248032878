import contextlib
import dataclasses
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from order_calib import checks
from order_calib.fitting import candidates, segments, whole_rows
from order_calib.fitting.baselines import MAX_MEMBERS
from order_calib.fitting.blend import Blend
from order_calib.fitting.calibrator import Calibrator
from order_calib.fitting.class_bias import advise_on_bias
from order_calib.fitting.collect import Collector
from order_calib.fitting.report import Report
from order_calib.fitting.summary import EXACT_RANKS, Summary, kept_ranks, multiplicities
from order_calib.fitting.temperature import fit_temperature
from order_calib.fitting.validation import Outcome, Trial
from order_calib.nn.diagonal import Temperature
from order_calib.nn.layers import Hidden, hidden_widths
from order_calib.nn.sorted_map import useful_head

AFFINE = ("vector", "matrix", "dirichlet")
BASELINES = (*AFFINE, "unconstrained")
METHODS = ("auto", "temperature", "diag", "oi", "op", *BASELINES)

# Wider rows get a head, and are refused by the methods whose size is their square.
MAX_SORTED = 4096
_ROWS_A_FOLD = 10


def fit(
    logits: Any,
    labels: Any = None,
    *,
    method: str = "auto",
    dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Any = None,
    probabilities: bool = False,
    seed: int = 0,
    head: int | None = None,
    hidden: Hidden | None = None,
    protocol: str | None = None,
    penalty: float | None = None,
    folds: int | None = None,
    guard: bool = True,
    group: Any = None,
    progress: bool | None = None,
) -> Calibrator:
    """Fits a calibrator on rows that the classifier was not trained on.

    Args:
        logits: A tensor or an array, with classes along `dim`, or one logit a row. Without
            `labels`, an iterable of `(logits, labels)` or `(logits, labels, sample_weight)`
            batches.
        labels: One class number a row.
        method: "auto" blends "temperature", "diag", "oi" and "op", which all keep predictions.
            The baselines "vector", "matrix", "dirichlet" and "unconstrained" can change them.
        dim: The axis of classes.
        ignore_index: Rows with this label are left out.
        sample_weight: One non-negative weight a row. Only their ratios matter.
        probabilities: Whether the scores are probabilities. The calibrator then takes those too.
        seed: Decides the folds and the first weights.
        head: Sort only this many classes when serving. The default is all, or 16 above 4096
            classes.
        hidden: Train the paper's network with these hidden widths, in place of the default one.
        protocol: "paper" to choose `hidden` from the paper's grid. It takes minutes.
        penalty: For "vector", "matrix" and "dirichlet". The default is chosen by cross-validation.
        folds: 5 by default, or 3 for the paper's protocol at 1000 classes or more.
        guard: Whether to fall back to temperature scaling where that does better on held-out folds.
        group: A `torch.distributed` group, whose ranks each bring rows and get the same calibrator.
        progress: Whether to show progress. The default is to show it on a terminal.

    >>> calibrator = fit(torch.tensor([[2.0, 0.0]] * 10), torch.tensor([0] * 9 + [1]))
    >>> calibrator.predict_proba(torch.tensor([[2.0, 0.0]]))
    tensor([[0.9000, 0.1000]])
    """
    plan = _Plan(method, head, hidden, protocol, penalty, folds, guard, progress)
    if labels is None and (sample_weight is not None or isinstance(logits, Tensor | np.ndarray)):
        raise TypeError(
            "fit needs labels, unless it is given batches, which bring their own labels and "
            "weights."
        )
    reading = {"dim": dim, "ignore_index": ignore_index, "probabilities": probabilities}
    collector = Collector(reading, head, plan.needs_whole_rows, plan.check_width, progress)
    source = logits if labels is None else [(logits, labels, sample_weight)]
    seed = operator.index(seed)
    with torch.inference_mode(False), torch.no_grad():
        summary, shape = collector.collect(source, group)

    with _own_state(seed):
        found: list[Any] = [None]
        if group is None or distributed.get_rank(group) == 0:
            found = [_fit_summary(plan, summary, shape.num_classes)]
        if group is not None:
            # Ranks with other processors or thread counts would round differently.
            distributed.broadcast_object_list(found, group=group, group_src=0)
        fitted, report, problem = found[0]
        calibrator = Calibrator(fitted, shape.num_classes, dim, shape.binary, bool(probabilities))
        calibrator.report = report
        calibrator.zero_grad()
        calibrator.requires_grad_(False).eval().to(collector.device)
    if problem:
        warnings.warn(problem, UserWarning, stacklevel=2)
    return calibrator


@dataclasses.dataclass
class _Plan:
    method: str
    head: int | None
    hidden: Hidden | None
    protocol: str | None
    penalty: float | None
    folds: int | None
    guard: bool
    progress: bool | None

    def __post_init__(self) -> None:
        checks.check_choice("method", self.method, METHODS)
        checks.check_choice("protocol", self.protocol, (None, "paper"))
        networks = ("diag", "oi", "op", "unconstrained")
        for name, methods in [
            ("head", ("auto", "oi", "op")),
            ("hidden", networks),
            ("penalty", AFFINE),
            ("protocol", METHODS[1:]),
        ]:
            if getattr(self, name) is not None and self.method not in methods:
                raise ValueError(
                    f"{name} applies to the methods {methods}, and method is {self.method!r}."
                )
        if self.head is not None:
            checks.check_count("head", self.head, 1, checks.MAX_HEAD)
        if self.folds is not None:
            checks.check_count("folds", self.folds, 2, MAX_MEMBERS)
        if self.hidden is not None:
            hidden_widths(self.hidden)
        if self.penalty is not None and not 0 <= self.penalty < math.inf:
            raise ValueError(f"penalty must be finite and not negative, and it is {self.penalty}.")

    @property
    def needs_whole_rows(self) -> bool:
        own_network = self.hidden is not None or self.protocol is not None
        return self.method in BASELINES or (self.method in ("oi", "op") and own_network)

    def check_width(self, num_classes: int) -> None:
        if self.method in ("matrix", "dirichlet") and num_classes > MAX_SORTED:
            raise ValueError(
                f"{self.method} takes at most {MAX_SORTED} classes, and there are {num_classes}. "
                'Use method="auto" or "vector".'
            )

    def head_for(self, num_classes: int) -> int | None:
        if self.head is not None:
            return useful_head(self.head, num_classes)
        return EXACT_RANKS if num_classes > MAX_SORTED and self.method != "diag" else None

    def architectures(self, num_classes: int) -> Sequence[Sequence[int]]:
        if self.hidden is not None:
            return [hidden_widths(self.hidden)]
        if self.protocol is not None:
            return whole_rows.paper_architectures(num_classes)
        return [(50, 50) if self.method == "unconstrained" else candidates.DEFAULT_HIDDEN]


@contextlib.contextmanager
def _own_state(seed: int) -> Iterator[None]:
    """A fit runs on the CPU in float32, and leaves the caller's modes as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(seed)
        yield


def _fit_summary(
    plan: _Plan, summary: Summary, num_classes: int
) -> tuple[nn.Module, Report, str | None]:
    kept, head = kept_ranks(num_classes, plan.head), plan.head_for(num_classes)
    slope, problem = fit_temperature(summary, multiplicities(kept, num_classes))
    report = Report(plan.method, "temperature", len(summary), num_classes, 1 / slope)
    plain: nn.Module = Temperature(temperature=1 / slope)
    if plan.method in ("auto", "oi", "op"):
        plain = strict = Blend(num_classes, -1, head)
        strict.log_slope.fill_(math.log(slope))
    if problem or plan.method == "temperature":
        return plain, dataclasses.replace(report, notes=(problem,) if problem else ()), problem

    weights = (summary.weights / summary.weights.mean()).float()
    folds = plan.folds or (3 if plan.protocol and num_classes >= 1000 else 5)
    # Rows count for less when a few of them hold most of the weight.
    if len(weights) / weights.square().mean() < _ROWS_A_FOLD * folds:
        note = f"Too few rows for {folds} folds of {_ROWS_A_FOLD}, so this is temperature scaling."
        return plain, dataclasses.replace(report, notes=(note,)), None

    trial = Trial(weights, folds, slope, plan.progress)
    rows, blend = segments.cut(summary, kept, num_classes, head, slope, weights)
    if plan.needs_whole_rows:
        baseline = whole_rows.temperature_losses(trial, summary)
    else:
        baseline = rows.losses(torch.ones_like(rows.gaps))
    outcome = _cross_validate(plan, trial, summary, rows, blend)
    report, accepted = _judge(plan, trial, report, baseline, outcome)
    if report.keeps_order and (
        advice := advise_on_bias(
            trial, summary, num_classes, outcome.losses if accepted else baseline
        )
    ):
        report = dataclasses.replace(report, notes=(*report.notes, advice))
    if not accepted and plan.method == "diag":
        plain = candidates.straight_diagonal(rows, slope)
    return outcome.map if accepted else plain, report, None


def _cross_validate(
    plan: _Plan, trial: Trial, summary: Summary, rows: segments.Segments, blend: Blend
) -> Outcome:
    architectures = plan.architectures(blend.num_classes)
    if plan.method in AFFINE:
        penalties = whole_rows.PENALTIES if plan.penalty is None else [plan.penalty]
        return whole_rows.fit_affine(trial, summary, plan.method, penalties)
    if plan.needs_whole_rows:
        return whole_rows.fit_network(trial, summary, plan.method, blend.head, architectures)
    names = ["diag", "oi", "op"] if plan.method == "auto" else [plan.method]
    return candidates.fit_blend(trial, rows, blend, names, architectures, plan.guard)


def _judge(
    plan: _Plan, trial: Trial, report: Report, baseline: Tensor, outcome: Outcome
) -> tuple[Report, bool]:
    """A method that was asked for must beat temperature scaling; `auto` must do so clearly."""
    gain = trial.gain(baseline, outcome.losses)
    scores = {"temperature": trial.mean(baseline), **outcome.candidates}
    if len(outcome.weights) > 1:
        scores["blend"] = trial.mean(outcome.losses)
    scores = {name: score for name, score in scores.items() if math.isfinite(score)}
    report = dataclasses.replace(
        report, folds=trial.folds, held_out_nll=scores, converged=trial.converged
    )
    # A large gain often comes from a few very wrong rows, which also make its error large.
    clear = min(2 * gain.error, max(gain.error, scores["temperature"] / 10))
    needed = clear if plan.method == "auto" else 0
    used = [name for name, weight in outcome.weights.items() if weight and name != "temperature"]
    if not (used and math.isfinite(gain.mean) and (gain.mean > needed or not plan.guard)):
        note = (
            f"{'The blend' if plan.method == 'auto' else plan.method} gained {gain.mean:.5f} ± "
            f"{1.96 * gain.error:.5f} on held-out folds, which is too little, so this is "
            "temperature scaling."
        )
        return dataclasses.replace(report, notes=(note,), converged=True), False
    accepted = dataclasses.replace(
        report,
        method="blend" if plan.method == "auto" else plan.method,
        keeps_order=plan.method not in BASELINES,
        weights=outcome.weights,
        gain=gain.mean,
        gain_interval=gain.interval,
        settings=outcome.settings,
    )
    return accepted, True
