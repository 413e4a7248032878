"""Folds, the optimiser, and the test that a candidate must pass."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

Item = TypeVar("Item")

# An optimiser stops once its last steps gain less than this share of the loss. One that runs out of
# steps counts as converged within ten times that.
_TOLERANCE, _LAST_STEPS = 2e-4, 5


def with_progress(
    items: Iterable[Item], title: str, show: bool | None, **options: Any
) -> Iterable[Item]:
    """If `show` is None, the bar appears on a terminal only."""
    return tqdm(items, title, leave=False, disable=None if show is None else not show, **options)


class Gain(NamedTuple):
    mean: float
    error: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - 1.96 * self.error, self.mean + 1.96 * self.error


@dataclasses.dataclass
class Trial:
    """The rows of one fit, dealt into folds, and what has been learned of them so far."""

    weights: Tensor  # with mean 1
    folds: int
    slope: float  # of temperature scaling
    progress: bool | None
    converged: bool = True

    def __post_init__(self) -> None:
        self.fold_of_row = torch.randperm(len(self.weights)) % self.folds

    def splits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows to fit on and the rows to score, for each fold."""
        for fold in range(self.folds):
            held = self.fold_of_row == fold
            yield (~held).nonzero()[:, 0], held.nonzero()[:, 0]

    def track(self, items: Iterable[Item], name: str, total: int | None = None) -> Iterable[Item]:
        return with_progress(items, f"Fitting {name}", self.progress, total=total)

    def mean(self, losses: Tensor) -> float:
        """Infinite for a candidate that has diverged."""
        return float((losses.double() * self.weights).mean().nan_to_num(torch.inf, torch.inf))

    def gain(self, baseline: Tensor, losses: Tensor) -> Gain:
        gains = (baseline - losses).double()
        mean = (gains * self.weights).mean()
        return Gain(float(mean), float(((gains - mean) * self.weights).norm() / len(gains)))

    def minimise(
        self,
        parameters: Iterable[Tensor],
        terms: Callable[[], Iterable[Tensor]],
        steps: int,
        tolerance: float = _TOLERANCE,
    ) -> None:
        """Runs L-BFGS on the sum of `terms()`, differentiated one by one to save memory."""
        optimiser = torch.optim.LBFGS(
            parameters, max_iter=steps, history_size=10, line_search_fn="strong_wolfe"
        )
        losses: list[float] = []

        def recent_gain() -> float:
            return 1 - min(losses) / min(losses[:-_LAST_STEPS], default=math.inf)

        def evaluate() -> float:
            optimiser.zero_grad()
            total = 0.0
            for term in terms():
                term.backward()
                total += term.item()
            losses.append(max(total, 1e-30))
            if total <= min(losses) and recent_gain() < tolerance:
                raise StopIteration
            return total

        with contextlib.suppress(StopIteration):
            optimiser.step(evaluate)
        self.converged &= len(losses) < steps or recent_gain() < 10 * _TOLERANCE


class Outcome(NamedTuple):
    """A fitted map, with each row's loss under the folds that did not see it."""

    map: nn.Module
    losses: Tensor
    weights: dict[str, float]
    candidates: dict[str, float]
    settings: dict[str, Any]
