"""The views that keep every score: rows of classes, and scores that stand alone."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.names import UNKNOWN
from order_calib.fitting.bias import Forecast, losses_and_pulls
from order_calib.fitting.problem import Problem
from order_calib.fitting.summary import EXACT_RANKS
from order_calib.metrics import Accumulator
from order_calib.reference.modules import without_masks


def _grades(logits: Tensor, labels: Tensor, weights: Tensor, **reading: Any) -> dict[str, float]:
    total = Accumulator(probabilities=False, **reading).update(logits, labels, weights)
    return {"nll": total.nll(), "brier": total.brier(), "ece": total.ece()}


@dataclasses.dataclass
class WholeRows:
    """A `View` whose outputs are logits. Those of masks are finite, and are ignored."""

    slope: float  # of temperature scaling, for a map that takes -65504 for the mask level
    tempered: Tensor
    masks: Tensor  # -inf or 0
    labels: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "WholeRows":
        logits, slope = problem.summary.whole * problem.shrinkage, problem.slope / problem.shrinkage
        masks = torch.zeros_like(logits).masked_fill(logits == -math.inf, -math.inf)
        return cls(slope, without_masks(logits) * slope, masks, problem.summary.labels)

    def scaled(self, factor: float) -> Tensor:
        return self.tempered * factor

    def losses(self, outputs: Tensor) -> Tensor:
        return losses_and_pulls(outputs + self.masks, self.labels)[0]

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        return _grades(outputs + self.masks, self.labels, weights)

    def forecast(self, outputs: Tensor) -> Forecast:
        width = outputs.shape[1]
        logs, classes = (outputs + self.masks).log_softmax(1).topk(min(width, EXACT_RANKS))
        return Forecast.leading(logs, classes, self.labels, width)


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
            scores = summary.depths[:, 1:] * (2 * summary.classes[:, :1] - 1)
            labels = labels[:, None]
        counted = (labels != UNKNOWN) & scores.isfinite()
        return cls(
            torch.where(counted, scores, 0), problem.slope, labels, counted, not problem.lone_scores
        )

    def scaled(self, factor: float) -> Tensor:
        return self.scores * (self.slope * factor)

    def losses(self, outputs: Tensor) -> Tensor:
        """The mean over labels, in which a mask costs nothing."""
        losses = functional.softplus(outputs * (1 - 2 * self.labels)) * self.counted
        return losses.sum(1) / (self.labels != UNKNOWN).sum(1).float().mean()

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        certain = torch.finfo(outputs.dtype).max * (2 * self.labels - 1).clamp(min=-1).float()
        outputs = torch.where(self.counted, outputs, certain)
        if self.two_columns:
            return _grades(functional.pad(outputs, (1, 0)), self.labels[:, 0], weights)
        return _grades(outputs, self.labels, weights, ignore_index=UNKNOWN, multilabel=True)

    def forecast(self, outputs: Tensor) -> Forecast:
        logits = functional.pad(outputs[..., None], (1, 0))
        classes = torch.arange(logits[0].numel()).view(-1, 2).expand_as(logits)
        return Forecast(logits, classes, self.labels.clamp(min=0).long(), self.counted)
