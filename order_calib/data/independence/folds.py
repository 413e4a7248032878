"""Rows dealt into folds, and the error of a gain that is measured on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from order_calib.data.arrays import dense_ranks, rows_by_number
from order_calib.data.independence.examples import Examples
from order_calib.data.independence.student import student_95

# A block is this many times as long as rows reach that err together, so that few reach out of it.
_BLOCK_REACH = 10
# However far they reach, there are so many blocks.
_FEWEST_BLOCKS = 20


def deal(examples: Examples, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each row's block, and each block's fold. A block is an example, or a stretch of rows."""
    blocks = examples.numbers
    length = min(round(1 + _BLOCK_REACH * (examples.shared - 1)), len(blocks) // _FEWEST_BLOCKS)
    if length > 1:
        # Equal rows move up to the first of them, and stay together if they fit into a block.
        firsts = blocks.scatter_reduce(0, examples.equal, blocks, "amin", include_self=False)
        firsts, order = firsts[examples.equal].sort(stable=True)
        starts = torch.searchsorted(firsts, firsts)
        places = starts // length + (blocks - starts) // length
        blocks = dense_ranks(places)[order.argsort()]
    return blocks, torch.randperm(int(blocks.max()) + 1, generator=generator) % count


class Folds:
    """Attributes:
    weights: Each row's worth in independent rows, so a penalty on their summed loss is a prior.
    training: (folds, rows): the same weights, with 0 where a fold holds the row out. A single
        example has one fold, which is trained on it too.
    held: The rows that each fold holds out.
    """

    def __init__(self, examples: Examples, count: int, generator: torch.Generator) -> None:
        self.weights = examples.worth.float()
        self._blocks, self._of_block = deal(examples, count, generator)
        self.count = min(count, len(self._of_block))
        self.of_row = self._of_block[self._blocks]
        is_held = self.of_row == torch.arange(self.count)[:, None]
        self.training = self.weights * ~(is_held & (self.count > 1))
        self.held = rows_by_number(self.of_row, self.count)
        self._sizes = self.by_block(1)

    def held_out(self, models: Sequence[Any], predict: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Each row's outputs under the model of the fold that holds it out."""
        parts = [predict(models[fold], rows) for fold, rows in enumerate(self.held)]
        return torch.cat(parts)[self.of_row.argsort(stable=True).argsort()]

    def mean(self, losses: Tensor) -> float:
        """Infinite for a candidate that has diverged."""
        total = losses.double() @ self.weights.double() / self._sizes.sum()
        return float(total.nan_to_num(torch.inf, torch.inf))

    def by_block(self, values: Tensor | int) -> Tensor:
        """Each block's weighted sum."""
        return self._blocks.bincount((values * self.weights).double())

    def mean_and_margin(self, sums: Tensor, without_fold: int = -1) -> tuple[Tensor, Tensor]:
        """From sums by block to the mean of a row, and half the width of its 95 % interval."""
        kept = (self._of_block != without_fold).double()
        size = self._sizes @ kept
        mean = sums @ kept / size
        spread = (sums - mean[..., None] * self._sizes).square_() @ kept
        others = max(int(kept.sum()) - 1, 1)
        return mean, student_95(others) * (spread * (others + 1) / others).sqrt() / size
