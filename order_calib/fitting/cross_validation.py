"""The one cross-validation: scores each candidate on held-out folds, and blends the best."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from order_calib.fitting.folds import Folds
from order_calib.fitting.progress import with_progress

if TYPE_CHECKING:
    from order_calib.fitting.family import Family, View

# Shares are whole numbers of this many parts.
_PARTS = 10
# The blend maximises its gain less this share of the 95 % interval's half width. So it moves away
# from the start only as far as the rows bear out.
_CAUTION = 0.2
# The held-out loss can rise a little and fall again as a penalty is relaxed, but not from here.
_HOPELESS = 1.03


class Candidate(NamedTuple):
    """Of the candidates with one name, the best goes on to the blend."""

    name: str
    recipe: Any  # for `Family.train`
    settings: dict[str, Any]  # for the report


class Trained(NamedTuple):
    models: Sequence[Any]  # one for each fold
    converged: bool


class Part(NamedTuple):
    share: float
    candidate: Candidate
    models: Sequence[Any]


class Outcome(NamedTuple):
    """A fitted map, with each row's outputs under the folds that did not see it."""

    map: nn.Module
    view: "View"
    outputs: Tensor
    shares: dict[str, float]
    scores: dict[str, float]
    settings: dict[str, Any]
    converged: bool
    keeps_order: bool
    # The outputs of the best candidate that treats all classes alike, where there is one.
    invariant: Tensor | None = None


class _Tried(NamedTuple):
    score: float
    candidate: Candidate
    models: Any
    converged: bool
    outputs: Tensor


def cross_validate(family: "Family", folds: Folds) -> Outcome:
    tried, start = _best_of_each_name(family, folds), family.start()
    stacked = torch.stack([start, *(entry.outputs for entry in tried)])
    shares, outputs = _blend(family, folds, stacked)
    used = [(share, entry) for share, entry in zip(shares[1:], tried, strict=True) if share]
    parts = [Part(share, entry.candidate, entry.models) for share, entry in used]
    names = [family.start_name, *(entry.candidate.name for entry in tried)]
    scores = [folds.mean(family.losses(start)), *(entry.score for entry in tried)]
    return Outcome(
        map=family.build(parts) if parts else family.plain(),
        view=family.view,
        outputs=family.viewed(outputs),
        shares=dict(zip(names, shares, strict=True)),
        scores=dict(zip(names, scores, strict=True)),
        settings={key: value for part in parts for key, value in part.candidate.settings.items()},
        converged=all(entry.converged for _, entry in used),
        keeps_order=family.keeps_order or not parts,
        invariant=next(
            (family.viewed(entry.outputs) for entry in tried if entry.candidate.name == "oi"), None
        ),
    )


def _best_of_each_name(family: "Family", folds: Folds) -> list[_Tried]:
    best: dict[str, _Tried] = {}
    for candidate in with_progress(
        family.candidates(), "Fitting", family.problem.settings.progress
    ):
        models, converged = family.train(candidate.recipe, folds)
        outputs = folds.held_out(models, family.predict)
        score = folds.mean(family.losses(outputs))
        so_far = best[candidate.name].score if candidate.name in best else math.inf
        if score < so_far:
            best[candidate.name] = _Tried(score, candidate, models, converged, outputs)
        elif family.ever_bolder and score > _HOPELESS * so_far:
            break
    return list(best.values())


def _blend(family: "Family", folds: Folds, stacked: Tensor) -> tuple[list[float], Tensor]:
    """Shares over the first axis, and each row's outputs under the shares of the other folds."""
    guard = family.problem.settings.guard or len(stacked) == 1
    # The first point of the grid is the start alone.
    counts = itertools.product(range(_PARTS, -1, -1), repeat=len(stacked))
    grid = [
        [n / _PARTS for n in point]
        for point in counts
        if sum(point) == _PARTS and (guard or not point[0])
    ]
    points = stacked.new_tensor(grid)

    baseline = family.losses(stacked[0])
    # One tensor for all points: a small one for each would pin the heap between the large ones.
    gains = torch.stack([folds.totals(baseline)] * len(points))
    for point, totals in zip(points, gains, strict=True):
        totals.copy_(folds.totals(baseline - family.losses(torch.tensordot(point, stacked, 1))))

    def best(without: int | None) -> int:
        return int(folds.gain(gains, without).at_least(_CAUTION).nan_to_num(-math.inf).argmax())

    chosen = [best(fold) for fold in range(folds.count)]
    outputs = folds.held_out(
        list(points[chosen]), lambda point, rows: torch.tensordot(point, stacked[:, rows], 1)
    )
    final = best(None)
    if guard and not (final and folds.mean(family.losses(outputs)) < folds.mean(baseline)):
        return grid[0], stacked[0]
    return grid[final], outputs
