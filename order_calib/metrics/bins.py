"""Claims sorted into bins by their probability. Bins are `(low, high]`, with 0 in the first."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.data.arrays import selected
from order_calib.data.independence.examples import Examples
from order_calib.metrics.scoring import Claims
from order_calib.runtime import checks

BINS = 15
MAX_BINS = 10_000


class Bins(NamedTuple):
    """Each bin's weight, and its weighted sums of claims and of outcomes, as (events, bins)."""

    weight: Tensor
    confidence: Tensor
    correct: Tensor

    def errors(self) -> Tensor:
        """The mean gap of each event that has any weight."""
        return self._over_weight((self.confidence - self.correct).abs().sum(-1))

    def debiased_error(self) -> float:
        """Kumar, Liang and Ma (2019): from each bin's square, less the variance of its outcome."""
        size = self.weight.clamp(min=2)
        share = self.correct / size
        square = (self.confidence / size - share) ** 2 - share * (1 - share) / (size - 1)
        sums = ((self.weight >= 2) * self.weight * square).sum(1).clamp(min=0)
        return float(self._over_weight(sums).mean().sqrt())

    def _over_weight(self, sums: Tensor) -> Tensor:
        weight = self.weight.sum(-1)
        return (sums / weight)[weight > 0]


def equal_width(bins: int) -> Tensor:
    """The inner edges."""
    checks.check_count("bins", bins, 1, MAX_BINS)
    return torch.arange(1, bins, dtype=torch.float64, device="cpu") / bins


def equal_mass(claims: Claims, bins: int) -> Tensor:
    """Each event's inner edges. An edge is the last value of its bin, so equal values share one."""
    checks.check_count("bins", bins, 1, MAX_BINS)
    known = claims.weight > 0
    ordered = claims.probability.where(known, math.inf).sort(0).values.T
    counts = known.sum(0)[:, None]
    steps = torch.arange(1, bins, device="cpu")
    # The first bins take the rows that are left over.
    ends = steps * (counts // bins) + steps.minimum(counts % bins)
    return ordered.gather(1, (ends - 1).clamp(min=0))


def places(claims: Claims, edges: Tensor) -> Tensor:
    """Each claim's bin, as (events, rows)."""
    return torch.searchsorted(edges, claims.probability.T.contiguous())


def add_up(claims: Claims, edges: Tensor) -> Tensor:
    """The three sums of `Bins`, stacked."""
    probability, happened, weight = (t.T for t in claims)
    terms = torch.stack([weight, probability * weight, happened * weight])
    sums = terms.new_zeros(3, len(weight), edges.shape[-1] + 1)
    return sums.scatter_add_(2, places(claims, edges).expand_as(terms), terms)


def ece_of(claims: Claims, bins: int = BINS) -> float:
    return float(Bins(*add_up(claims.pooled(), equal_width(bins))).errors())


class Diagram(NamedTuple):
    """The bins that hold anything: the points of a reliability diagram."""

    place: Tensor
    weight: Tensor
    claimed: Tensor
    happened: Tensor
    # How many independent rows of equal weight would measure `happened` as well.
    size: Tensor

    @classmethod
    def of(cls, claims: Claims, examples: Examples, edges: Tensor) -> "Diagram":
        """Pools all events."""
        known = claims.weight.flatten() > 0
        numbers = examples.numbers[:, None].expand_as(claims.weight).flatten()[known]
        claims = selected(claims.pooled(), known)
        place, bin_of = places(claims, edges)[0].unique(return_inverse=True)
        probability, happened, weight = (t[:, 0].double() for t in claims)
        total = bin_of.bincount(weight)
        claimed, share = (bin_of.bincount(weight * t) / total for t in (probability, happened))

        # Rows of one example that share a bin err together, by one correlation for all bins.
        pairs, pair_of = (numbers * len(place) + bin_of).unique(return_inverse=True)
        alone = bin_of.bincount(weight.square())
        together = (pairs % len(place)).bincount(pair_of.bincount(weight).square()) - alone
        misses = weight * (happened - share[bin_of])
        covariance = pair_of.bincount(misses).square().sum() - misses.square().sum()
        most = (together * share * (1 - share)).sum()
        correlation = (covariance / most).clamp(0, 1) if most > 0 else 1.0
        size = total.square() / (alone + correlation * together) / examples.shared
        return cls(place, total, claimed, share, size)

    def error_by_chance(self) -> tuple[float, float]:
        """The mean and standard deviation of the ECE, if every claim were exactly right."""
        n = self.size.clamp(min=1)
        p = self.claimed.clamp(0, 1)
        # De Moivre's mean absolute deviation of a binomial, which also holds for a bin of one row.
        k = (n * p).floor() + 1
        ways = (n + 1).lgamma() - k.lgamma() - (n - k + 1).lgamma()
        gaps = 2 * (ways + k.xlogy(p) + (n - k + 1).xlogy(1 - p)).exp() / n
        gaps = gaps.where((p > 0) & (p < 1), 0)
        shares = self.weight / self.weight.sum()
        variances = (p * (1 - p) / n - gaps.square()).clamp(min=0)
        return float(shares @ gaps), float(shares.square() @ variances) ** 0.5
