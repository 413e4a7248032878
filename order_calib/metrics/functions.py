"""One number each, from `(logits, labels)`. The keywords are those of `Accumulator`."""

from typing import Any

from order_calib.data.labelled import Batch
from order_calib.metrics import scoring
from order_calib.metrics.accumulator import Accumulator
from order_calib.metrics.bins import Bins, add_up, equal_mass


def accuracy(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The share of rows whose first largest score is the label's."""
    return Accumulator(**options).update(logits, labels, sample_weight).accuracy()


def nll(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean negative log-probability of the label, unclipped."""
    return Accumulator(**options).update(logits, labels, sample_weight).nll()


def brier(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean squared distance to the one-hot label, summed over classes."""
    return Accumulator(**options).update(logits, labels, sample_weight).brier()


def ece(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean gap between confidence and accuracy, over `bins` bins of equal width.

    For one score a row, and multi-label rows, it is the gap between the probability of a positive
    and the share of positives.
    """
    return Accumulator(**options).update(logits, labels, sample_weight).ece()


def classwise_ece(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The same gap for each class's probability, averaged over classes."""
    totals = Accumulator(classwise=True, **options)
    return totals.update(logits, labels, sample_weight).classwise_ece()


def adaptive_ece(logits: Any, labels: Any, **options: Any) -> float:
    """ECE over `bins` bins of equal mass."""
    return float(_equal_mass_bins(logits, labels, False, **options).errors())


def debiased_ece(logits: Any, labels: Any, **options: Any) -> float:
    """The debiased L2 form of ECE's gap, over bins of equal mass."""
    return float(_equal_mass_bins(logits, labels, False, **options).debiased_square_errors().sqrt())


def marginal_error(logits: Any, labels: Any, **options: Any) -> float:
    """The debiased L2 gap for each class's probability, as a root mean square over classes."""
    squares = _equal_mass_bins(logits, labels, True, **options).debiased_square_errors()
    return float(squares.mean().sqrt())


def _equal_mass_bins(
    logits: Any,
    labels: Any,
    every_class: bool,
    *,
    bins: int = 15,
    dim: int = -1,
    ignore_index: int | None = -100,
    probabilities: bool | None = None,
    multilabel: bool = False,
) -> Bins:
    batch = Batch(
        logits,
        labels,
        dim=dim,
        ignore_index=ignore_index,
        probabilities=probabilities,
        multilabel=multilabel,
    )
    scored = (rows for _, rows in scoring.score_all(batch, probabilities))
    claims = scoring.joined([r.classes if every_class else r.claims.pooled() for r in scored])
    return Bins(*add_up(claims, equal_mass(claims, bins)))
