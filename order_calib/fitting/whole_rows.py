"""The views that keep every score: rows of classes, and scores that stand alone."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.names import UNKNOWN
from order_calib.fitting.method import Forecast
from order_calib.fitting.minimise import losses_and_pulls
from order_calib.fitting.problem import Problem
from order_calib.fitting.summary import EXACT_RANKS
from order_calib.metrics import Accumulator
from order_calib.reference.modules import without_masks


def _grades(
    logits: Tensor, labels: Tensor, weights: Tensor, **description: Any
) -> dict[str, float]:
    logits = logits.clamp(max=torch.finfo(logits.dtype).max)
    total = Accumulator(probabilities=False, **description).update(logits, labels, weights)
    return {"nll": total.nll(), "brier": total.brier(), "ece": total.ece()}


class WholeRows:
    """A `View` whose outputs are logits. Those of masks are finite, and are ignored."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.labels = problem.summary.labels
        # Temperature scaling's slope, for a map that takes -65504 for the mask level.
        self.slope = problem.slope / problem.shrinkage
        logits = problem.summary.whole * problem.shrinkage
        self.tempered = without_masks(logits) * self.slope
        self.masks = logits.masked_fill(logits > -math.inf, 0)  # -inf or 0

    def scaled(self, factor: float) -> Tensor:
        return self.tempered * factor

    def losses(self, outputs: Tensor) -> Tensor:
        return losses_and_pulls(outputs + self.masks, self.labels)[0]

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        return _grades(outputs + self.masks, self.labels, weights)

    def forecast(self, outputs: Tensor) -> Forecast:
        count = min(self.problem.num_classes, EXACT_RANKS)
        logs, classes = (outputs + self.masks).log_softmax(1).topk(count)
        return Forecast.leading(logs, classes, self.problem)


class LoneScores:
    """A `View` whose outputs are (rows, labels) log-odds. Two columns are their difference."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        summary = problem.summary
        scores = summary.whole
        if not summary.multilabel:
            scores = summary.depths[:, 1:] * (2 * summary.classes[:, :1] - 1)
        self.labels = summary.labels.view_as(scores)  # 0, 1 or UNKNOWN
        self.counted = (self.labels != UNKNOWN) & scores.isfinite()  # a mask does not count
        self.scores = torch.where(self.counted, scores, 0)

    def scaled(self, factor: float) -> Tensor:
        return self.scores * (self.problem.slope * factor)

    def losses(self, outputs: Tensor) -> Tensor:
        """The mean over labels, in which a mask costs nothing."""
        losses = functional.softplus(outputs * (1 - 2 * self.labels)) * self.counted
        return losses.sum(1) / (self.labels != UNKNOWN).sum(1).float().mean()

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        certain = torch.finfo(outputs.dtype).max * (2 * self.labels - 1).sign().float()
        outputs = torch.where(self.counted, outputs, certain)
        if not self.problem.lone_scores:
            return _grades(functional.pad(outputs, (1, 0)), self.labels[:, 0], weights)
        return _grades(outputs, self.labels, weights, ignore_index=UNKNOWN, multilabel=True)

    def forecast(self, outputs: Tensor) -> Forecast:
        logits = functional.pad(outputs[..., None], (1, 0))
        classes = torch.arange(logits[0].numel()).view(-1, 2).expand_as(logits)
        return Forecast(logits, classes, self.labels.clamp(min=0).long(), self.counted)
