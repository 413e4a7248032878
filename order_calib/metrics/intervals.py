"""95 % intervals for weighted means over rows, of which only whole examples are independent."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.data.independence.examples import Examples
from order_calib.data.independence.student import Z, student_95

# With fewer examples, there is too little to resample, and intervals are Student's.
FEWEST_TO_RESAMPLE = 10
_TAILS = (0.025, 0.975)
_RESAMPLES = 2000
# More examples are dealt into this many lots, which are as independent as they are.
_MOST_LOTS = 1000
# A variance this far under its terms is their rounding.
_NEGLIGIBLE = 1e-9


class Estimate(NamedTuple):
    """A value and its 95 % interval, whose ends are NaN where there is none."""

    value: float
    low: float
    high: float

    def clipped(self, lowest: float, highest: float) -> "Estimate":
        return Estimate(self.value, max(self.low, lowest), min(self.high, highest))


class Resampler:
    """Draws examples with replacement, and uses the same draws for every figure.

    A mean is given by its `terms`: each row's value times its weight.
    """

    def __init__(self, examples: Examples, weights: Tensor, seed: int) -> None:
        numbers = examples.numbers
        count = int(numbers.max()) + 1
        generator = torch.Generator().manual_seed(seed)
        self._widening = math.sqrt(examples.shared)
        self._lots = lots = min(count, _MOST_LOTS)
        self._lot = torch.randperm(count, generator=generator, device="cpu")[numbers] % lots
        self._weights = self._lot.bincount(weights)
        squares = numbers.bincount(weights).square().sum()
        # How many independent rows of equal weight the examples are worth.
        self._even_size = float(weights.sum() ** 2 / squares) / examples.shared
        drawn = torch.randint(lots, (_RESAMPLES, lots), generator=generator, device="cpu")
        # How often each draw holds each lot.
        ones = weights.new_ones(drawn.shape)
        self._counts = torch.zeros_like(ones).scatter_add_(1, drawn, ones)

    def studentised(self, terms: Tensor, *, positive: bool = False) -> Estimate:
        """The bootstrap of a mean over its own standard error, which holds up under skew."""
        value, misses, error = self._spread(terms)
        plain = self.around(value, error)
        if self._lots < FEWEST_TO_RESAMPLE or not math.isfinite(error):
            return plain
        if positive and value > 0:
            # Student's interval for the logarithm, which cannot reach 0.
            plain = plain._replace(low=value * math.exp(plain.low / value - 1))
        weights = self._weights
        columns = [misses, weights, misses.square(), misses * weights, weights.square()]
        miss, weight, squares, products, weight_squares = (self._counts @ torch.stack(columns, 1)).T
        shifts = miss / weight
        variances = squares - 2 * shifts * products + shifts.square() * weight_squares
        errors = variances.clamp(min=0).sqrt() / weight
        # A draw that misses the few rows that differ has no spread to be measured by.
        steps = torch.where(variances > _NEGLIGIBLE * squares, shifts * error / errors, shifts)
        below, above = (steps.quantile(steps.new_tensor(_TAILS)) * self._widening).tolist()
        # Skew lengthens one side, and with few examples it shortens the other too far.
        return Estimate(value, min(value - above, plain.low), max(value - below, plain.high))

    def symmetric(self, terms: Tensor) -> Estimate:
        """For terms that are too lumpy to be studentised."""
        value, _, error = self._spread(terms)
        return self.around(value, error)

    def share(self, terms: Tensor) -> Estimate:
        """For values of 0 and 1, where a sample with no 0 still leaves doubt."""
        value, low, high = self.symmetric(terms)
        if math.isnan(low):
            return Estimate(value, low, high)
        variance = ((high - low) / (2 * Z)) ** 2
        size = value * (1 - value) / variance if variance > _NEGLIGIBLE**2 else self._even_size
        return Estimate(value, *map(float, wilson(terms.new_tensor(value), size)))

    def absolute_sums(self, terms: Tensor, kinds: Tensor) -> Tensor:
        """For each draw, the sum over kinds of each kind's absolute sum, over the draw's weight.

        `terms` and `kinds` have a column for each cell of a row.
        """
        count = int(kinds.max()) + 1
        places = (self._lot[:, None] * count + kinds).flatten()
        sums = places.bincount(terms.flatten(), self._lots * count).view(self._lots, count)
        return (self._counts @ sums).abs().sum(1) / (self._counts @ self._weights)

    def around(self, value: float, error: float) -> Estimate:
        """Student's interval, from the spread that resampling gives to a value."""
        if self._lots == 1:
            return Estimate(value, math.nan, math.nan)
        error *= self._widening * math.sqrt(self._lots / (self._lots - 1))
        reach = student_95(self._lots - 1) * error
        return Estimate(value, value - reach, value + reach)

    def _spread(self, terms: Tensor) -> tuple[float, Tensor, float]:
        """The mean, what each lot adds to its error, and its standard error."""
        sums = self._lot.bincount(terms)
        total = self._weights.sum()
        value = float(sums.sum() / total)
        misses = sums - value * self._weights
        return value, misses, float(misses.norm() / total)


def wilson(share: Tensor, size: Tensor | float) -> tuple[Tensor, Tensor]:
    """Wilson's interval for a share of `size` independent rows."""
    share = share.clamp(0, 1)
    pull = Z**2 / size
    centre = (share + pull / 2) / (1 + pull)
    reach = (pull * share * (1 - share) + pull**2 / 4).sqrt() / (1 + pull)
    return (centre - reach).clamp(0).minimum(share), (centre + reach).clamp(max=1).maximum(share)
