"""The default with `keep_predictions=False`: the usual map, and then a `ClassStage`."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from order_calib.fitting.cross_validation import Candidate, Outcome, Part, Trained
from order_calib.fitting.families import slopes
from order_calib.fitting.families.linear import LinearFit
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.built import built, prefixed
from order_calib.maps.class_stage import ClassStage, evidence
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.sort import sort
from order_calib.reference.serving import segment_under

# With more classes than this, the stage has no matrix.
MAX_MIXED = 256
# Evidence levels off under this share of an even probability.
_SOFTNESS = 0.02
# Standard deviations of a bias, of a weight on the diagonal and of one off it, from the most timid
# candidate to the boldest. They were tuned on calibration splits. The last is that at 10 classes,
# and falls with this power of their number.
_PRIORS = ((0.1, 0.02, 0.01), (0.3, 0.05, 0.03), (0.8, 0.12, 0.08), (2.0, 0.3, 0.2))
_CLASS_POWER = 0.25
_TOLERANCE, _QUICK_TOLERANCE = 1e-4, 2e-3


class Stage(Family):
    keeps_order, needs_whole_rows, ever_bolder = False, True, True
    view: WholeRows
    adapts, start_name = True, "first stage"
    priors: ClassVar[Sequence[tuple[float, float, float]]] = _PRIORS
    tolerance = _TOLERANCE

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view, self.order_kept = WholeRows.of(problem), slopes.Invariant(problem)
        self.first = self.order_kept.plain()
        self.full = problem.num_classes <= MAX_MIXED

    def fit(self, folds: Folds) -> Outcome:
        first = self.order_kept.fit(folds)
        # To cope with a strong bias, the first map may have bent what the stage must straighten.
        starts = [
            (first.map, first.outputs),
            (self.order_kept.plain(), self.order_kept.viewed(self.order_kept.start())),
        ]
        quick = QuickStage(self.problem)
        self.first, held_out_slopes = min(
            starts, key=lambda start: folds.mean(quick.losses(start[1], folds))
        )
        second = self.follow(held_out_slopes, folds)
        scores = first.scores | second.scores
        if second.keeps_order or folds.mean(self.view.losses(second.outputs)) > folds.mean(
            first.view.losses(first.outputs)
        ):
            return first._replace(scores=scores)
        return second._replace(scores=scores, converged=first.converged and second.converged)

    def follow(self, held_out_slopes: Tensor, folds: Folds) -> Outcome:
        """The stage learns from what the first map makes of rows that it has not seen."""
        values, indices = sort(self.problem.summary.whole)
        under = segment_under(self.order_kept.view.ranks, torch.arange(self.problem.num_classes))
        m = held_out_slopes[:, under] * self.problem.slope
        m[:, -1] = 0
        base = cumsum_unsort(values, indices, m)
        self.log_softness = math.log(_SOFTNESS / self.problem.num_classes)
        seen = evidence(base, self.log_softness)
        self.centre = seen.mean(0)
        self.linear = LinearFit(
            self.view, base.nan_to_num(neginf=0), seen - self.centre, self.full, self.tolerance
        )

        return super().fit(folds)

    def start(self) -> Tensor:
        return self.linear.base

    def candidates(self) -> Iterable[Candidate]:
        return [Candidate("matrix" if self.full else "vector", prior, {}) for prior in self.priors]

    def train(self, recipe: tuple[float, float, float], folds: Folds) -> Trained:
        bias, diagonal, mixing = recipe
        mixing *= (10 / self.problem.num_classes) ** _CLASS_POWER
        return self.linear.train(folds, bias**-2, diagonal**-2, mixing**-2)

    def predict(self, model: Tensor, rows: Tensor) -> Tensor:
        return self.linear.predict(model, rows)

    def plain(self) -> nn.Module:
        return self.first

    def build(self, parts: Sequence[Part]) -> nn.Module:
        mean, first = self.linear.mean(parts), self.first
        assert isinstance(first, RankSlopes)
        tensors = {
            "log_softness": self.centre.new_tensor(self.log_softness),
            "bias": mean.of(-self.centre[None])[0],
            "diagonal": mean.diagonal + mean.common,
        } | ({"mixing": mean.mixing} if self.full else {})
        return built(lambda: ClassStage(first, self.full), tensors | prefixed("first", first))


class QuickStage(Stage):
    """Enough to tell whether a stage would help."""

    priors, tolerance = _PRIORS[2:3], _QUICK_TOLERANCE

    def losses(self, held_out_slopes: Tensor, folds: Folds) -> Tensor:
        return self.view.losses(self.follow(held_out_slopes, folds).outputs)
