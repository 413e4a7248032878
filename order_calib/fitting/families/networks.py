"""The paper's own networks, trained with Adam on whole rows."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.fitting.cross_validation import Candidate, Part, Trained
from order_calib.fitting.families import slopes
from order_calib.fitting.families.modules import architectures, drawn
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.baselines import Unconstrained
from order_calib.maps.built import built, prefixed
from order_calib.maps.ensemble import Ensemble
from order_calib.nn.ranked import OrderInvariant, OrderPreserving

# Adam's settings are the paper's authors'.
_LEARNING_RATE, _WEIGHT_DECAY, _EPOCHS = 0.005, 0.0005, 40
_PATIENCE, _BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 6, 16, 32, 256
# A network sees logits in units of this many temperatures.
_SPREAD = 4.0
_USUAL_HIDDEN = (50, 50)
# A network whose last epoch was its best, by this share of the loss, was still learning.
_STILL_LEARNING = 2e-3


class _Networks(Family):
    name: ClassVar[str]
    needs_whole_rows = True
    view: WholeRows

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view = WholeRows.of(problem)
        numbers = {
            "log_slope": math.log(self.view.slope),
            "centre": float(self.view.tempered.mean()),
        }
        self.numbers = {name: self.view.logits.new_tensor(value) for name, value in numbers.items()}

    def make(self, hidden: Sequence[int], count: int, share: float) -> Any:
        """A map that is the mean of `count` networks, its `members`."""
        raise NotImplementedError

    def candidates(self) -> Iterable[Candidate]:
        return [
            Candidate(self.name, hidden, {"hidden": list(hidden)})
            for hidden in architectures(self.problem) or [_USUAL_HIDDEN]
        ]

    def train(self, recipe: Sequence[int], folds: Folds) -> Trained:
        """All folds stop at one epoch: a choice for each would flatter their held-out loss."""
        models = [
            drawn(lambda: self.make(recipe, 1, 1.0), self.problem.generator)
            for _ in range(folds.count)
        ]
        for model in models:
            model.load_state_dict(self.numbers, strict=False)
        optimisers = [
            torch.optim.Adam(m.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
            for m in models
        ]
        best, scores = models, [math.inf]
        while len(scores) <= _EPOCHS and min(scores) in scores[-_PATIENCE:]:
            for model, optimiser, weights in zip(models, optimisers, folds.training, strict=True):
                self._epoch(model, optimiser, weights / folds.weights.mean())
            scores.append(folds.mean(self.view.losses(folds.held_out(models, self.predict))))
            if scores[-1] < min(scores[:-1]):
                best = copy.deepcopy(models)
        return Trained(best, scores[-1] >= (1 - _STILL_LEARNING) * min(scores[:-1]))

    def _epoch(self, model: nn.Module, optimiser: torch.optim.Optimizer, weights: Tensor) -> None:
        fitted = weights.nonzero()[:, 0]
        size = min(max(len(fitted) // _BATCHES_AN_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)
        for rows in fitted[torch.randperm(len(fitted), generator=self.problem.generator)].split(
            size
        ):
            optimiser.zero_grad()
            with torch.enable_grad():
                losses = functional.cross_entropy(
                    model(self.view.logits[rows]), self.view.labels[rows], reduction="none"
                )
                (losses @ weights[rows] / len(rows)).backward()
            optimiser.step()

    def predict(self, model: nn.Module, rows: Tensor) -> Tensor:
        return torch.cat(
            [model(self.view.logits[part]) for part in rows.split(_LARGEST_BATCH)]
        ).nan_to_num(math.nan, math.nan, 0)

    def build(self, parts: Sequence[Part]) -> nn.Module:
        ((share, candidate, models),) = parts
        members = nn.ModuleList(model.members[0] for model in models)
        return built(
            lambda: self.make(candidate.recipe, len(models), share),
            self.numbers | prefixed("members", members),
        )


class Invariant(_Networks):
    name = "oi"
    member: ClassVar[type[OrderInvariant | OrderPreserving]] = OrderInvariant

    def make(self, hidden: Sequence[int], count: int, share: float) -> Ensemble:
        width, head = self.problem.num_classes, self.problem.head
        return Ensemble(
            width,
            -1,
            head,
            [self.member(width, hidden, head=head) for _ in range(count)],
            _SPREAD,
            share,
        )

    def plain(self) -> nn.Module:
        return slopes.Invariant(self.problem).plain()


class ByClass(Invariant):
    name, member = "op", OrderPreserving


class Perceptron(_Networks):
    name, keeps_order = "unconstrained", False

    def make(self, hidden: Sequence[int], count: int, share: float) -> Unconstrained:
        return Unconstrained(self.problem.num_classes, -1, hidden, count, _SPREAD, share)
