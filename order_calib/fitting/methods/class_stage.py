"""The default with `keep_predictions=False`: the usual map, and then a `ClassStage`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from order_calib.fitting.method import Candidate, Parts
from order_calib.fitting.methods.linear import LinearMethod, Precisions
from order_calib.fitting.methods.slopes import RankSlopesMethod
from order_calib.fitting.shrink import Mixture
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
# candidate to the boldest. They were tuned on calibration splits.
_DEVIATIONS = ((0.1, 0.02, 0.01), (0.3, 0.05, 0.03), (0.8, 0.12, 0.08), (2.0, 0.3, 0.2))
# Those off the diagonal hold at so many classes, and fall with this power of their number.
_TUNED_CLASSES = 10
_CLASS_POWER = 0.25
_TOLERANCE = 1e-4
# To choose the first map, a stage is trained quickly: with these deviations, to this tolerance.
_QUICK_DEVIATIONS = _DEVIATIONS[2]
_QUICK_TOLERANCE = 2e-3


def after(first: Any, mixture: Mixture) -> "ClassStageMethod":
    """The stage after the `RankSlopesMethod` that made this mixture, or after its start alone.

    To cope with a strong bias, a first map may bend what the stage must then straighten.
    """
    view = WholeRows(first.problem)
    stage = ClassStageMethod(view, first, mixture)
    if not mixture.used:
        return stage
    plain = ClassStageMethod(view, first, Mixture([], first.start))
    alone = first.folds.mean(view.losses(stage.start))
    return plain if plain.quick_loss() < min(stage.quick_loss(), alone) else stage


class ClassStageMethod(LinearMethod):
    """It is trained on what the first map makes of rows that it has not seen."""

    def __init__(self, view: WholeRows, first: RankSlopesMethod, mixture: Mixture) -> None:
        problem = first.problem
        width = problem.num_classes
        super().__init__(problem, view)
        self.first = first.build(mixture.used)
        self.start_name = "first stage" if mixture.used else first.start_name
        slopes = first.view.with_tail(factors(mixture.outputs) * first.view.unit) * problem.slope
        m = slopes[:, segment_under(first.view.ranks, torch.arange(width))]
        m[:, -1] = 0
        logits = cumsum_unsort(*sort(problem.summary.whole), m)
        self.log_softness = math.log(_SOFTNESS / width)
        self.evidence = evidence(logits, self.log_softness)
        self.centre = self.evidence.mean(0)
        self.evidence -= self.centre
        self.start = logits.nan_to_num_(neginf=0)
        self.columns = width if width <= MAX_MIXED else 0

    def _train(self, deviations: Sequence[Any], tolerance: float) -> Iterator[Candidate]:
        narrower = (_TUNED_CLASSES / self.problem.num_classes) ** _CLASS_POWER
        priors = [
            Precisions(bias**-2, diagonal**-2, (mixing * narrower) ** -2, settings={})
            for bias, diagonal, mixing in deviations
        ]
        return self.train("matrix" if self.columns else "vector", priors, tolerance)

    def quick_loss(self) -> float:
        return next(self._train([_QUICK_DEVIATIONS], _QUICK_TOLERANCE)).loss

    def fit(self) -> Iterator[Candidate]:
        return self._train(_DEVIATIONS, _TOLERANCE)

    def build(self, parts: Parts) -> Map:
        if not parts:
            return self.first
        tensors = self.tensors(parts, self.centre) | prefixed("first", self.first)
        tensors["log_softness"] = self.centre.new_tensor(self.log_softness)
        return built(lambda: ClassStage(self.first, bool(self.columns)), tensors)
