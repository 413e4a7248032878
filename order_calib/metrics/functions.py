"""One number each, from `(logits, labels)`. The keywords for reading rows are those of `fit`."""

from typing import Any

from order_calib.data.arrays import joined
from order_calib.data.description import Description, reads_rows
from order_calib.data.reader import Batch
from order_calib.metrics import scoring
from order_calib.metrics.accumulator import NO_INTERVAL, Accumulator
from order_calib.metrics.bins import BINS, Bins, add_up, equal_mass

_summed = reads_rows(groups=NO_INTERVAL)
_counted = reads_rows(
    groups=NO_INTERVAL, sample_weight="Bins of equal mass count rows. For weights, use ece."
)


@_summed
def accuracy(logits: Any, labels: Any, *, sample_weight: Any = None, **description: Any) -> float:
    """The share of rows whose first largest score is the label's."""
    return Accumulator(**description).update(logits, labels, sample_weight).accuracy()


@_summed
def nll(logits: Any, labels: Any, *, sample_weight: Any = None, **description: Any) -> float:
    """The mean negative log-probability of the label, unclipped."""
    return Accumulator(**description).update(logits, labels, sample_weight).nll()


@_summed
def brier(logits: Any, labels: Any, *, sample_weight: Any = None, **description: Any) -> float:
    """The mean squared distance to the one-hot label, summed over classes."""
    return Accumulator(**description).update(logits, labels, sample_weight).brier()


@_summed
def ece(
    logits: Any, labels: Any, *, bins: int = BINS, sample_weight: Any = None, **description: Any
) -> float:
    """The mean gap between confidence and accuracy, over `bins` bins of equal width.

    For one score a row, and multi-label rows, it is the gap between the probability of a positive
    and the share of positives.
    """
    return Accumulator(bins=bins, **description).update(logits, labels, sample_weight).ece()


@_summed
def classwise_ece(
    logits: Any, labels: Any, *, bins: int = BINS, sample_weight: Any = None, **description: Any
) -> float:
    """The gap of `ece` for each class's probability, averaged over classes."""
    totals = Accumulator(bins=bins, classwise=True, **description)
    return totals.update(logits, labels, sample_weight).classwise_ece()


@_counted
def adaptive_ece(logits: Any, labels: Any, *, bins: int = BINS, **description: Any) -> float:
    """ECE over `bins` bins of equal mass."""
    return float(_equal_mass_bins(logits, labels, bins, description).errors())


@_counted
def debiased_ece(logits: Any, labels: Any, *, bins: int = BINS, **description: Any) -> float:
    """The debiased L2 form of ECE's gap, over bins of equal mass."""
    return _equal_mass_bins(logits, labels, bins, description).debiased_error()


@_counted
def marginal_error(logits: Any, labels: Any, *, bins: int = BINS, **description: Any) -> float:
    """The debiased L2 gap for each class's probability, as a root mean square over classes."""
    return _equal_mass_bins(logits, labels, bins, description, classwise=True).debiased_error()


def _equal_mass_bins(
    logits: Any, labels: Any, bins: int, description: Any, classwise: bool = False
) -> Bins:
    batch = Batch(Description(**description), logits, labels).judged()
    scored = (scoring.score(batch, chunk) for chunk in batch.chunks())
    claims = joined([classes if classwise else rows.claims.pooled() for rows, classes in scored])
    return Bins(*add_up(claims, equal_mass(claims, bins)))
