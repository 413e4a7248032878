"""The default with `keep_predictions=False`: the usual map, and then a `ClassStage`."""

import math
from collections.abc import Iterator, Sequence

import torch

from order_calib.fitting.method import Candidate, Parts
from order_calib.fitting.methods.linear import LinearMethod, Prior
from order_calib.fitting.methods.slopes import RankSlopesMethod
from order_calib.fitting.problem import Problem
from order_calib.fitting.shrink import Blend, shrink
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.built import built, prefixed
from order_calib.maps.class_stage import ClassStage
from order_calib.nn.served import Map
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.serve_rows import MAX_MIXED
from order_calib.ops.sort import sort
from order_calib.reference.rank_slopes import factors
from order_calib.reference.serving import evidence, segment_under

# Evidence levels off under this share of an even probability.
_SOFTNESS = 0.02
# Standard deviations of a bias, of a weight on the diagonal and of one off it, from the most timid
# candidate to the boldest. They were tuned on calibration splits. The last holds at so many
# classes, and falls with this power of their number.
_PRIORS = ((0.1, 0.02, 0.01), (0.3, 0.05, 0.03), (0.8, 0.12, 0.08), (2.0, 0.3, 0.2))
_TUNED_CLASSES, _CLASS_POWER, _QUICK_PRIOR = 10, 0.25, _PRIORS[2]
_TOLERANCE, _QUICK_TOLERANCE = 1e-4, 2e-3


def after_the_better_map(problem: Problem) -> "ClassStageMethod":
    """To cope with a strong bias, a first map may bend what the stage must then straighten."""
    view, first = WholeRows.of(problem), RankSlopesMethod(problem, "oi")
    blend = shrink(first, first.fit())
    stage = ClassStageMethod(view, first, blend)
    if not blend.used:
        return stage
    plain = ClassStageMethod(view, first, Blend([], first.start))
    alone = problem.folds.mean(view.losses(stage.start))
    return plain if plain.quick_loss() < min(stage.quick_loss(), alone) else stage


class ClassStageMethod(LinearMethod):
    """It is trained on what the first map makes of rows that it has not seen."""

    def __init__(self, view: WholeRows, first: RankSlopesMethod, blend: Blend) -> None:
        super().__init__(first.problem, view)
        problem, width = self.problem, self.problem.num_classes
        self.first = first.build(blend.used)
        self.start_name = "first stage" if blend.used else first.start_name
        slopes = first.view.with_tail(factors(blend.outputs) * first.view.unit) * problem.slope
        m = slopes[:, segment_under(first.view.ranks, torch.arange(width))]
        m[:, -1] = 0
        logits = cumsum_unsort(*sort(problem.summary.whole), m)
        self.log_softness = math.log(_SOFTNESS / width)
        self.evidence = evidence(logits, self.log_softness)
        self.centre = self.evidence.mean(0)
        self.evidence -= self.centre
        self.start, self.columns = logits.nan_to_num_(neginf=0), width * (width <= MAX_MIXED)

    def _train(
        self, deviations: Sequence[Sequence[float]], tolerance: float
    ) -> Iterator[Candidate]:
        narrower = (_TUNED_CLASSES / self.problem.num_classes) ** _CLASS_POWER
        priors: list[Prior] = [(a**-2, b**-2, (c * narrower) ** -2, {}) for a, b, c in deviations]
        return self.train("matrix" if self.columns else "vector", priors, tolerance)

    def quick_loss(self) -> float:
        return next(self._train([_QUICK_PRIOR], _QUICK_TOLERANCE)).loss

    def fit(self) -> Iterator[Candidate]:
        return self._train(_PRIORS, _TOLERANCE)

    def build(self, parts: Parts) -> Map:
        if not parts:
            return self.first
        tensors = self.tensors(parts, self.centre) | prefixed("first", self.first)
        tensors["log_softness"] = self.centre.new_tensor(self.log_softness)
        return built(lambda: ClassStage(self.first, bool(self.columns)), tensors)
