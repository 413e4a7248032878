"""The views that keep every score: rows of classes, and scores that stand alone."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.family import Problem
from order_calib.labelled import UNKNOWN
from order_calib.metrics import Accumulator
from order_calib.reference.modules import without_masks

_SCORES_AT_ONCE = 2**17


def _grades(logits: Tensor, labels: Tensor, weights: Tensor, **reading: Any) -> dict[str, float]:
    total = Accumulator(probabilities=False, **reading).update(logits, labels, weights)
    return {"nll": total.nll(), "brier": total.brier(), "ece": total.ece()}


@dataclasses.dataclass
class WholeRows:
    """A `View` whose outputs are logits. Those of masks are finite, and are ignored."""

    logits: Tensor  # as a map that takes -65504 for the mask level is given them
    slope: float  # of temperature scaling, on those
    tempered: Tensor
    masks: Tensor  # -inf or 0
    labels: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "WholeRows":
        logits, slope = problem.summary.whole * problem.shrinkage, problem.slope / problem.shrinkage
        masks = torch.zeros_like(logits).masked_fill(logits == -math.inf, -math.inf)
        return cls(logits, slope, without_masks(logits) * slope, masks, problem.summary.labels)

    def chunks(self) -> list[slice]:
        size = max(1, _SCORES_AT_ONCE // self.logits.shape[1])
        return [slice(first, first + size) for first in range(0, len(self.labels), size)]

    def scaled(self, factor: float) -> Tensor:
        return self.tempered * factor

    def losses(self, outputs: Tensor) -> Tensor:
        return functional.cross_entropy(outputs + self.masks, self.labels, reduction="none")

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        return _grades(outputs + self.masks, self.labels, weights)


@dataclasses.dataclass
class LoneScores:
    """A `View` whose outputs are (rows, labels) log-odds. Two columns are their difference."""

    scores: Tensor  # 0 where they do not count
    slope: float
    labels: Tensor  # 0, 1 or UNKNOWN
    counted: Tensor  # whether the label is known and the score is no mask
    two_columns: bool

    @classmethod
    def of(cls, problem: Problem) -> "LoneScores":
        summary = problem.summary
        scores, labels = summary.whole, summary.labels
        if not summary.multilabel:
            scores, labels = (
                summary.depths[:, 1:] * (2 * summary.classes[:, :1] - 1),
                labels[:, None],
            )
        counted = (labels != UNKNOWN) & scores.isfinite()
        return cls(
            torch.where(counted, scores, 0), problem.slope, labels, counted, not problem.lone_scores
        )

    def scaled(self, factor: float) -> Tensor:
        return self.scores * (self.slope * factor)

    def losses_by_label(self, outputs: Tensor) -> Tensor:
        return functional.softplus(outputs * (1 - 2 * self.labels)) * self.counted

    def losses(self, outputs: Tensor) -> Tensor:
        """The mean over labels, in which a mask costs nothing."""
        return self.losses_by_label(outputs).sum(1) / (self.labels != UNKNOWN).sum(1).float().mean()

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        certain = torch.finfo(outputs.dtype).max * (2 * self.labels - 1).clamp(min=-1).float()
        outputs = torch.where(self.counted, outputs, certain)
        if self.two_columns:
            return _grades(functional.pad(outputs, (1, 0)), self.labels[:, 0], weights)
        return _grades(outputs, self.labels, weights, ignore_index=UNKNOWN, multilabel=True)
