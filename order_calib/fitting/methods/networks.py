"""The paper's own networks, trained with Adam on whole rows."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.methods.modules import architectures, drawn
from order_calib.fitting.minimise import losses_and_pulls
from order_calib.fitting.problem import Problem
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.baselines import Unconstrained
from order_calib.maps.built import built, prefixed
from order_calib.maps.ensemble import Ensemble
from order_calib.maps.rank_slopes import strict_tempering
from order_calib.nn.layers import mlp
from order_calib.nn.ranked import OrderInvariant, OrderPreserving
from order_calib.nn.served import Map

# Adam's settings are the paper's authors'.
_LEARNING_RATE = 0.005
_WEIGHT_DECAY = 0.0005
_EPOCHS = 40
# Training stops once the best epoch lies so many epochs back.
_PATIENCE = 6
_BATCHES_AN_EPOCH = 16
_SMALLEST_BATCH, _LARGEST_BATCH = 32, 256
# A network sees logits in units of this many temperatures.
_SPREAD = 4.0
_USUAL_HIDDEN = (50, 50)
# A network whose last epoch was its best, by this share of the loss, was still learning.
_STILL_LEARNING = 2e-3


class _Networks(Method):
    view: WholeRows

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, WholeRows(problem))
        self.centre = self.start.mean()
        self.absences = problem.absences()

    def new(self, hidden: Sequence[int]) -> nn.Module:
        raise NotImplementedError

    def fit(self) -> Iterator[Candidate]:
        return map(self._train, architectures(self.problem) or [_USUAL_HIDDEN])

    def _train(self, hidden: Sequence[int]) -> Candidate:
        """All folds stop at one epoch: a choice for each would flatter their held-out loss."""
        name = self.problem.options.method
        generator = self.problem.generator
        models = [drawn(lambda: self.new(hidden), generator) for _ in range(self.folds.count)]
        weights = nn.ModuleList(models).parameters()
        optimiser = torch.optim.Adam(
            weights, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
        )
        losses = [math.inf]
        while len(losses) <= _EPOCHS and min(losses) in losses[-_PATIENCE:]:
            self._epoch(models, optimiser)
            candidate = self.candidate(name, models, True, hidden=list(hidden))
            if len(losses) == 1 or candidate.loss < min(losses):
                best = candidate._replace(models=copy.deepcopy(models))
            losses.append(candidate.loss)
        return best._replace(converged=losses[-1] >= (1 - _STILL_LEARNING) * min(losses[:-1]))

    def _epoch(self, models: Sequence[nn.Module], optimiser: torch.optim.Optimizer) -> None:
        weights = self.folds.weights / self.folds.weights.mean()
        order = torch.randperm(len(weights), generator=self.problem.generator)
        fitted = [order[training[order] > 0] for training in self.folds.training]
        size = min(max(len(fitted[0]) // _BATCHES_AN_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)
        count = math.ceil(len(fitted[0]) / size) or 1
        for batches in zip(*(rows.tensor_split(count) for rows in fitted), strict=True):
            optimiser.zero_grad()
            with torch.enable_grad():
                outputs = torch.cat(list(map(self.predict, models, batches)))
            rows = torch.cat(batches)
            logits = outputs + self.view.masks[rows] + self.absences
            pulls = losses_and_pulls(logits, self.view.labels[rows])[1]
            outputs.backward(pulls * (weights[rows, None] * len(models) / len(rows)))
            optimiser.step()

    def inputs(self, rows: Tensor) -> Tensor:
        return (self.start[rows] - self.centre) / _SPREAD

    def tensors(self, candidate: Candidate) -> dict[str, Tensor]:
        log_slope = self.centre.new_tensor(math.log(self.view.slope))
        members = prefixed("members", nn.ModuleList(candidate.models))
        return {"log_slope": log_slope, "centre": self.centre, **members}


class SortedNetworks(_Networks):
    """OI and OP."""

    def new(self, hidden: Sequence[int]) -> Any:
        kind = OrderInvariant if self.problem.options.method == "oi" else OrderPreserving
        return kind(self.problem.num_classes, hidden, head=self.problem.head)

    def predict(self, model: nn.Module, rows: Tensor) -> Tensor:
        out = model(self.inputs(rows) + self.view.masks[rows])
        return out.nan_to_num(math.nan, math.nan, 0) * _SPREAD

    def build(self, parts: Parts) -> Map:
        if not parts:
            return strict_tempering(self.problem.num_classes, self.problem.slope, self.problem.head)
        ((share, candidate),) = parts
        shape = self.problem.num_classes, -1, self.problem.head
        return built(
            lambda: Ensemble(*shape, candidate.models, _SPREAD, share), self.tensors(candidate)
        )


class Perceptrons(_Networks):
    def new(self, hidden: Sequence[int]) -> nn.Module:
        return mlp(self.problem.num_classes, hidden, self.problem.num_classes, zero=True)

    def predict(self, model: nn.Module, rows: Tensor) -> Tensor:
        return self.start[rows] + model(self.inputs(rows))

    def build(self, parts: Parts) -> Map:
        if not parts:
            return super().build(parts)
        ((share, candidate),) = parts
        shape = self.problem.num_classes, -1, candidate.settings["hidden"], self.folds.count
        return built(lambda: Unconstrained(*shape, _SPREAD, share), self.tensors(candidate))
