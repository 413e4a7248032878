"""Rows dealt into folds, and the error of a gain that is measured on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.data.independence.examples import Examples
from order_calib.data.independence.student import student_95

# A block is this many times as long as rows reach that err together, so that few reach out of it.
_BLOCK_REACH = 10
# However far they reach, there are so many blocks.
_FEWEST_BLOCKS = 20


def deal(examples: Examples, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each row's block, and each block's fold. A block is an example, or a stretch of rows."""
    blocks, rows = examples.numbers, len(examples.numbers)
    length = min(round(1 + _BLOCK_REACH * (examples.shared - 1)), rows // _FEWEST_BLOCKS)
    if length > 1:
        # Equal rows move up to the first of them, and stay together if they fit into a block.
        firsts, order = (
            torch.zeros_like(blocks)
            .scatter_reduce(0, examples.equal, blocks, "amin", include_self=False)[examples.equal]
            .sort(stable=True)
        )
        starts = torch.searchsorted(firsts, firsts)
        places = starts // length + (blocks - starts) // length
        blocks = places.unique(return_inverse=True)[1][order.argsort()]
    return blocks, torch.randperm(int(blocks.max()) + 1, generator=generator) % count


class Gain(NamedTuple):
    mean: Tensor
    # Half the width of its 95 % interval.
    margin: Tensor


class Folds:
    """Attributes:
    weights: Each row's worth in independent rows, so a penalty on their summed loss is a prior.
    training: (folds, rows): the same weights, with 0 where a fold holds the row out. A single
        example has one fold, which is trained on it too.
    held: The rows that each fold holds out.
    """

    def __init__(self, examples: Examples, count: int, generator: torch.Generator) -> None:
        self.weights = examples.worth.float()
        self._blocks, of_block = deal(examples, count, generator)
        self.count, self.of_row = min(count, len(of_block)), of_block[self._blocks]
        is_held = self.of_row == torch.arange(self.count)[:, None]
        self.training = self.weights * ~(is_held & (self.count > 1))
        self.held = [rows.nonzero()[:, 0] for rows in is_held]
        self._members = (of_block[:, None] == torch.arange(self.count)).double()
        self._sizes = self._by_block(torch.ones_like(self.weights))
        self._counts = torch.stack([self._sizes**power for power in range(3)]) @ self._members

    def held_out(self, models: Sequence[Any], predict: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Each row's outputs under the model of the fold that holds it out."""
        parts = [predict(models[fold], rows) for fold, rows in enumerate(self.held)]
        return torch.cat(parts)[torch.cat(self.held).argsort()]

    def mean(self, losses: Tensor) -> float:
        """Infinite for a candidate that has diverged."""
        total = losses.double() @ self.weights.double() / self._sizes.sum()
        return float(total.nan_to_num(torch.inf, torch.inf))

    def _by_block(self, values: Tensor) -> Tensor:
        return self._blocks.bincount((values * self.weights).double())

    def totals(self, gains: Tensor) -> Tensor:
        """From each row's gain to the (3, folds) sums that `gain` needs."""
        sums = self._by_block(gains)
        return torch.stack([sums, sums * sums, sums * self._sizes]) @ self._members

    def gain(self, totals: Tensor, without: int = -1) -> Gain:
        """The mean gain, leaving out the fold `without`."""
        kept = (torch.arange(self.count) != without).double()
        count, size, size_squares = self._counts @ kept
        total, squares, products = (totals @ kept).unbind(-1)
        mean, others = total / size, max(int(count) - 1, 1)
        spread = (squares - 2 * mean * products + mean.square() * size_squares).clamp(min=0)
        return Gain(mean, student_95(others) * (spread * (others + 1) / others).sqrt() / size)
