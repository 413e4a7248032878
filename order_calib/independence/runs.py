"""Finds runs of neighbouring rows that err together, as the pixels of an image do."""

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.independence.errors import errors
from order_calib.independence.traits import Traits

# Neighbouring stretches of rows are alike if their errors correlate by this many standard errors.
_SIGNIFICANT = 3.5
# A block is this many times the longest such stretch, so that few runs straddle two blocks.
_STRETCHES_A_BLOCK = 8
FEWEST_BLOCKS = 10
# Rows are sorted by confidence if it turns at so few of them, or follows their place so closely.
_TURNS_IF_SORTED, _TREND_IF_SORTED = 0.01, 0.6


def blocks(traits: Traits) -> Tensor | None:
    """Each row's block of neighbours, or None if neighbours are no more alike than other rows."""
    count, stretch = len(traits.label), max(map(_longest_stretch, errors(traits)))
    if not stretch or _is_sorted_by_confidence(traits.lead):
        return None

    # Each cut is made where the rows change most, in the middle half of its window.
    length = max(min(stretch * _STRETCHES_A_BLOCK, count // FEWEST_BLOCKS), 2)
    changes = functional.pad(traits.point.diff(dim=0).norm(dim=1), (1, 0))
    first = length - length // 4
    windows = changes[first:].unfold(0, length // 2, length)
    cuts = first + length * torch.arange(len(windows), device="cpu") + windows.argmax(1)
    return torch.bucketize(torch.arange(count, device="cpu"), cuts, right=True)


def _is_sorted_by_confidence(lead: Tensor) -> bool:
    steps = lead.diff().sign()
    steps = steps[steps != 0]
    ranks = torch.stack(
        [lead.unique(return_inverse=True)[1], torch.arange(len(lead), device="cpu")]
    )
    seldom_turns = (steps.diff() != 0).sum() < _TURNS_IF_SORTED * len(steps)
    return bool(seldom_turns or ranks.double().corrcoef()[0, 1].abs() > _TREND_IF_SORTED)


def _longest_stretch(sums: Tensor) -> int:
    """The longest power of two at which a stretch's errors tell of the next one's, or 0."""
    longest, length = 0, 1
    while len(sums) >= 2 * FEWEST_BLOCKS:
        products = (sums[1:] * sums[:-1]).sum(1)
        # With few errors the products themselves understate what chance can do.
        by_chance = torch.maximum(products.norm(), (sums.T @ sums).norm() / len(sums) ** 0.5)
        if products.sum() > _SIGNIFICANT * by_chance:
            longest = length
        sums, length = sums[: len(sums) // 2 * 2].unflatten(0, (-1, 2)).sum(1), 2 * length
    return longest
