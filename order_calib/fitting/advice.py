"""A cheap measure of what changing predictions would gain, so that the report can say so."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.cross_validation import Outcome
from order_calib.fitting.families.class_stage import Correction
from order_calib.fitting.families.curves import ZeroMoved
from order_calib.fitting.family import Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.segments import Segments
from order_calib.fitting.summary import ALWAYS_WHOLE
from order_calib.fitting.whole_rows import WholeRows

# In rows too wide to keep whole, a class takes a bias where it is among so many leading ones.
_LEADING, _BIAS_DEVIATION = 12, 1.0
_STEPS, _TOLERANCE, _NO_MASS = 15, 2e-3, 40
# The share of the NLL that a bias must save to be worth a note.
_WORTH_SAYING = 0.015


def advise_on_bias(problem: Problem, folds: Folds, outcome: Outcome) -> list[str]:
    losses = outcome.view.losses(outcome.outputs)
    freed = _freed_losses(problem, folds, outcome)
    before, after = folds.mean(losses), folds.mean(freed)
    if (
        after > (1 - _WORTH_SAYING) * before
        or folds.gain(folds.totals(losses - freed)).at_least() <= 0
    ):
        return []
    return [
        "The classifier is biased toward some classes. Repairing that lowers the held-out NLL from "
        f"{before:#.3g} to {after:#.3g} ({1 - after / before:.1%}), but changes predictions. "
        "If that is fine, pass keep_predictions=False."
    ]


def _freed_losses(problem: Problem, folds: Folds, outcome: Outcome) -> Tensor:
    """Each row's held-out loss under a quick form of the fit that may change predictions."""
    if problem.num_classes == 2 or problem.lone_scores:
        freed = ZeroMoved(problem).fit(folds)
        return freed.view.losses(freed.outputs)
    view = Segments.cut(problem, problem.head)
    starts = [view.scaled(1), *([] if outcome.invariant is None else [outcome.invariant])]
    if problem.num_classes > ALWAYS_WHOLE:
        return _with_biases(problem, folds, view, starts[-1])
    rows = WholeRows.of(problem)
    return min(
        (Correction(problem, rows, view.ranks, s).quick_losses(folds) for s in starts),
        key=folds.mean,
    )


def _with_biases(problem: Problem, folds: Folds, view: Segments, slopes: Tensor) -> Tensor:
    """Each row's held-out loss once the classes have biases, and all slopes a new scale."""
    count = min(_LEADING, problem.num_classes)
    present, classes = problem.summary.classes[:, :count].unique(return_inverse=True)
    is_label = (problem.summary.classes[:, :count] == problem.summary.labels[:, None]).float()
    depths = functional.pad((view.gaps * slopes).cumsum(1), (1, 0)).clamp(max=_NO_MASS)
    counts, label_depths = (
        functional.pad(view.counts, (1, 0), value=1),
        (view.label_gaps * slopes).sum(1),
    )

    def losses(parameters: Tensor, rows: Tensor | slice) -> Tensor:
        biases = (
            parameters[..., 1:].index_select(-1, classes[rows].flatten()).unflatten(-1, (-1, count))
        )
        scale = parameters[..., :1].exp()
        logits = (
            functional.pad(biases, (0, depths.shape[1] - count)) - depths[rows] * scale[..., None]
        )
        total = (logits.clamp(-_NO_MASS, _NO_MASS).exp() * counts[rows]).sum(-1)
        return total.log() + label_depths[rows] * scale - (biases * is_label[rows]).sum(-1)

    def terms(parameters: Tensor) -> Iterator[Tensor]:
        yield (parameters / _BIAS_DEVIATION).square().sum(1) / 2
        for rows in view.chunks():
            yield (losses(parameters, rows) * folds.training[:, rows]).sum(1)

    p = (counts.log() - depths).softmax(1)[:, :count]
    spread = p * (1 - p) * folds.weights[:, None]
    curvature = (
        torch.cat(
            [2 * spread.sum()[None], classes.flatten().bincount(spread.flatten(), len(present))]
        )
        + _BIAS_DEVIATION**-2
    )
    found = minimise(
        with_gradient(terms),
        curvature.new_zeros(folds.count, len(curvature)),
        curvature,
        _STEPS,
        _TOLERANCE,
    )
    return folds.held_out(list(found.parameters), losses)
