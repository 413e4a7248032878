"""Tells very low scores from masks.

A mask is a number that somebody chose: it is round, or it stands in many places. Real scores that
reach as far, such as those of naive Bayes, are spread over many magnitudes, or are rare and odd.
"""

import dataclasses
import math

import torch
from torch import Tensor

from order_calib.maps.calibrator import MAX_DOUBLINGS
from order_calib.reference.weak_order import MASK_LEVEL

# Scores under this are counted, in bins of their float32 bits: 16 bins for each doubling.
LOW, _BIN_SHIFT = -4096.0, 19
_LOWEST_LEVEL = MASK_LEVEL * 2.0**MAX_DOUBLINGS
# Masks fill fewer bins than this, and lie so many doublings under any real score.
_BINS_IF_REAL, _DOUBLINGS_APART = 5, 6
# A bin is crowded with this many scores for each row. A round number's logarithm, to the base 2 or
# 10, is this close to a whole one.
_CROWDED, _ROUND = 0.02, 2e-3
# Scores that are served later may lie this many doublings under the lowest one seen.
_HEADROOM = 10


@dataclasses.dataclass
class LowScores:
    """For each bin, how many scores fell in it, and the size of the largest."""

    bins: dict[int, tuple[int, float]] = dataclasses.field(default_factory=dict)

    def add(self, scores: Tensor) -> None:
        sizes = -scores[(scores < LOW) & (scores > _LOWEST_LEVEL)].float().cpu()
        bins = (sizes.view(torch.int32) >> _BIN_SHIFT).long()
        counts = bins.bincount()
        largest = sizes.new_zeros(len(counts)).scatter_reduce(0, bins, sizes, "amax")
        filled = counts.nonzero()[:, 0].tolist()
        self.merge(LowScores({i: (int(counts[i]), float(largest[i])) for i in filled}))

    def merge(self, other: "LowScores") -> None:
        for i, (count, size) in other.bins.items():
            own_count, own_size = self.bins.get(i, (0, 0.0))
            self.bins[i] = own_count + count, max(own_size, size)

    def mask_doublings(self, rows: int, typical_top: float) -> int:
        """How often -65504 must be doubled to lie under every real score, and over the masks."""
        bins = [self.bins[i] for i in sorted(self.bins)]
        chosen = [count >= _CROWDED * rows or _is_round(size) for count, size in bins]
        if len(bins) < _BINS_IF_REAL and all(chosen) and typical_top > MASK_LEVEL:
            return 0
        depths, masks = [math.log2(size / -MASK_LEVEL) for _, size in bins], math.inf
        for first in range(len(bins) - 1, max(len(bins) - _BINS_IF_REAL, 0), -1):
            if all(chosen[first:]) and depths[first] - depths[first - 1] >= _DOUBLINGS_APART:
                depths, masks = depths[:first], depths[first]
        if not depths or depths[-1] <= 0:
            return 0
        return min(math.ceil(min(depths[-1] + _HEADROOM, (depths[-1] + masks) / 2)), MAX_DOUBLINGS)


def _is_round(size: float) -> bool:
    return any(abs(log - round(log)) < _ROUND for log in (math.log2(size), math.log10(size)))
