"""Tells very low scores from masks.

A mask is a number that somebody chose: it is round, or it stands in many places. Real scores that
reach as far, such as those of naive Bayes, are spread over many magnitudes, or are rare and odd.
"""

import math

import torch
from torch import Tensor

from order_calib.maps.calibrator import MAX_DOUBLINGS
from order_calib.reference.weak_order import MASK_LEVEL

# Scores under this are counted.
LOW = -4096.0
# A score's bin is its size's float32 bits, shifted this far: 16 bins for each doubling.
_BIN_SHIFT = 19
_BIN_COUNT = 2 ** (31 - _BIN_SHIFT)
_LOWEST_LEVEL = MASK_LEVEL * 2.0**MAX_DOUBLINGS
# Masks fill fewer bins than this.
_BINS_IF_REAL = 5
# They lie so many doublings under any real score.
_DOUBLINGS_APART = 6
# A bin is crowded with this many scores for each row.
_CROWDED = 0.02
# A round number's logarithm, to the base 2 or 10, is this close to a whole one.
_ROUND = 2e-3
# Scores that are served later may lie this many doublings under the lowest one seen.
_HEADROOM = 10


class LowScores:
    """For each bin, how many scores fell in it, and the size of the largest."""

    def __init__(self) -> None:
        self.counts, self.largest = torch.zeros(2, _BIN_COUNT, dtype=torch.float64, device="cpu")

    def add(self, scores: Tensor) -> None:
        sizes = -scores[(scores < LOW) & (scores > _LOWEST_LEVEL)].float().cpu()
        bins = (sizes.view(torch.int32) >> _BIN_SHIFT).long()
        self.counts += bins.bincount(minlength=_BIN_COUNT)
        self.largest.scatter_reduce_(0, bins, sizes.double(), "amax")

    def merge(self, other: "LowScores") -> None:
        self.counts += other.counts
        self.largest.clamp_(min=other.largest)

    def mask_doublings(self, rows: int, typical_top: float) -> int:
        """How often -65504 must be doubled to lie under every real score, and over the masks."""
        bins = torch.stack([self.counts, self.largest], 1)[self.counts > 0].tolist()
        chosen = [count >= _CROWDED * rows or _is_round(size) for count, size in bins]
        if len(bins) < _BINS_IF_REAL and all(chosen) and typical_top > MASK_LEVEL:
            return 0
        # In doublings past -65504: the real scores' bins, and the first of the masks'.
        depths = [math.log2(size / -MASK_LEVEL) for _, size in bins]
        masks = math.inf
        for first in range(len(bins) - 1, max(len(bins) - _BINS_IF_REAL, 0), -1):
            if all(chosen[first:]) and depths[first] - depths[first - 1] >= _DOUBLINGS_APART:
                masks = depths[first]
                del depths[first:]
        if not depths or depths[-1] <= 0:
            return 0
        return min(math.ceil(min(depths[-1] + _HEADROOM, (depths[-1] + masks) / 2)), MAX_DOUBLINGS)


def _is_round(size: float) -> bool:
    return any(abs(log - round(log)) < _ROUND for log in (math.log2(size), math.log10(size)))
