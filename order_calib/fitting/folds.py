"""Rows dealt into folds by independent example, and the error of a gain measured on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.independence import Examples, student_95


class Gain(NamedTuple):
    mean: Tensor
    error: Tensor
    # The standard errors on each side of a 95 % interval.
    reach: float

    def at_least(self, caution: float = 1) -> Tensor:
        """The interval's lower end, or a point that share of the way there."""
        return self.mean - caution * self.reach * self.error


class Folds:
    """Attributes:
    weights: For each row. They add up to the count of independent rows that all are worth, so a
        penalty that is added to the weighted sum of losses acts as a prior.
    training: (folds, rows): the same weights, with 0 where a fold holds the row out.
    held: The rows that each fold holds out.
    """

    def __init__(
        self, examples: Examples, weights: Tensor, count: int, generator: torch.Generator
    ) -> None:
        self.examples, self.weights, self.count = examples, weights.float(), count
        self.of_example = torch.randperm(examples.total, generator=generator) % count
        self.of_row = self.of_example[examples.numbers]
        is_held = self.of_row == torch.arange(count)[:, None]
        self.training, self.held = (
            self.weights * ~is_held,
            [rows.nonzero()[:, 0] for rows in is_held],
        )
        self._sizes = self._by_example(torch.ones_like(self.weights))
        self._members = (self.of_example[:, None] == torch.arange(count)).double()
        self._counts = torch.stack([self._sizes**power for power in range(3)]) @ self._members

    def held_out(self, models: Sequence[Any], predict: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Each row's outputs under the model of the fold that holds it out."""
        with torch.no_grad():
            parts = [predict(model, rows) for model, rows in zip(models, self.held, strict=True)]
        return torch.cat(parts)[torch.cat(self.held).argsort()]

    def mean(self, losses: Tensor) -> float:
        """Infinite for a candidate that has diverged."""
        total = losses.double() @ self.weights.double() / self._sizes.sum()
        return float(total.nan_to_num(torch.inf, torch.inf))

    def _by_example(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(*values.shape[:-1], self.examples.total)
        return sums.index_add(-1, self.examples.numbers, values * self.weights).double()

    def totals(self, values: Tensor) -> Tensor:
        """From (..., rows) gains to the (..., 3, folds) sums that `gain` needs."""
        sums = self._by_example(values)
        return torch.stack([sums, sums * sums, sums * self._sizes], -2) @ self._members

    def gain(self, totals: Tensor, without: int | None = None) -> Gain:
        """The mean gain, leaving out the fold `without`."""
        kept = (torch.arange(self.count) != (-1 if without is None else without)).double()
        (count, size, size_squares), (total, squares, products) = (
            self._counts @ kept,
            (totals @ kept).unbind(-1),
        )
        mean, others = total / size, max(int(count) - 1, 1)
        spread = (squares - 2 * mean * products + mean.square() * size_squares).clamp(min=0)
        return Gain(mean, (spread * (others + 1) / others).sqrt() / size, student_95(others))
