"""The default with `keep_predictions=False`: the usual map, and then a `ClassStage`."""

import math
from collections.abc import Iterable, Sequence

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
_CLASS_POWER, _QUICK_PRIOR = 0.25, _PRIORS[2]
_TOLERANCE, _QUICK_TOLERANCE = 1e-4, 2e-3


class Correction:
    """The stage's training, on what a first map makes of rows that it has not seen."""

    def __init__(
        self, problem: Problem, view: WholeRows, knot_ranks: Tensor, held_out_slopes: Tensor
    ) -> None:
        self.view, self.width = view, problem.num_classes
        values, indices = sort(problem.summary.whole)
        m = held_out_slopes[:, segment_under(knot_ranks, torch.arange(self.width))] * problem.slope
        m[:, -1] = 0
        base = cumsum_unsort(values, indices, m)
        self.log_softness = math.log(_SOFTNESS / self.width)
        seen = evidence(base, self.log_softness)
        self.centre = seen.mean(0)
        self.linear = LinearFit(
            view, base.nan_to_num_(neginf=0), seen.sub_(self.centre), self.width <= MAX_MIXED
        )

    def train(self, prior: tuple[float, float, float], folds: Folds, tolerance: float) -> Trained:
        bias, diagonal, mixing = prior
        mixing *= (10 / self.width) ** _CLASS_POWER
        return self.linear.train(folds, bias**-2, diagonal**-2, mixing**-2, tolerance)

    def quick_losses(self, folds: Folds) -> Tensor:
        """Each row's held-out loss under one rough fit, which tells what a stage gains."""
        models, _ = self.train(_QUICK_PRIOR, folds, _QUICK_TOLERANCE)
        return self.view.losses(folds.held_out(models, self.linear.predict))


class Stage(Family):
    keeps_order, needs_whole_rows, ever_bolder, adapts = False, True, True, True
    start_name = "first stage"
    view: WholeRows

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view, self.order_kept = WholeRows.of(problem), slopes.Invariant(problem)
        self._follow(self.order_kept.plain(), self.order_kept.viewed(self.order_kept.start()))

    def _follow(self, first: nn.Module, held_out_slopes: Tensor) -> None:
        self.first = first
        self.correction = Correction(
            self.problem, self.view, self.order_kept.view.ranks, held_out_slopes
        )

    def fit(self, folds: Folds) -> Outcome:
        first, plain = self.order_kept.fit(folds), (self.first, self.correction)
        self._follow(first.map, first.outputs)
        # To cope with a strong bias, the first map may have bent what the stage must straighten.
        self.first, self.correction = min(
            plain,
            (self.first, self.correction),
            key=lambda pair: folds.mean(pair[1].quick_losses(folds)),
        )
        second = super().fit(folds)
        scores = first.scores | second.scores
        before, after = (folds.mean(each.view.losses(each.outputs)) for each in (first, second))
        if second.keeps_order or after > before:
            return first._replace(scores=scores)
        return second._replace(scores=scores, converged=first.converged and second.converged)

    def start(self) -> Tensor:
        return self.correction.linear.base

    def candidates(self) -> Iterable[Candidate]:
        name = "matrix" if self.correction.linear.columns else "vector"
        return [Candidate(name, prior, {}) for prior in _PRIORS]

    def train(self, recipe: tuple[float, float, float], folds: Folds) -> Trained:
        return self.correction.train(recipe, folds, _TOLERANCE)

    def predict(self, model: Tensor, rows: Tensor) -> Tensor:
        return self.correction.linear.predict(model, rows)

    def plain(self) -> nn.Module:
        return self.first

    def build(self, parts: Sequence[Part]) -> nn.Module:
        mean, centre, first = self.correction.linear.mean(parts), self.correction.centre, self.first
        assert isinstance(first, RankSlopes)
        tensors = {
            "log_softness": centre.new_tensor(self.correction.log_softness),
            "bias": mean.of(-centre[None])[0],
            "diagonal": mean.diagonal + mean.common,
        }
        if full := bool(mean.mixing.numel()):
            tensors["mixing"] = mean.mixing
        return built(lambda: ClassStage(first, full), tensors | prefixed("first", first))
