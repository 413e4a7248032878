"""Several outputs scored on the same rows, with the uncertainty of each figure."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.data.arrays import dense_ranks, joined
from order_calib.data.description import reads_rows
from order_calib.data.independence.examples import examples_of
from order_calib.data.independence.student import Z
from order_calib.data.reader import Batch
from order_calib.metrics import scoring
from order_calib.metrics.bins import BINS, Bins, Diagram, add_up, ece_of, equal_width, places
from order_calib.metrics.comparison import Comparison
from order_calib.metrics.intervals import Estimate, Resampler
from order_calib.metrics.scoring import Claims, Probabilities

MAX_SEGMENTS = 1000
# The metrics whose terms are skewed, with the highest value that each can have.
_SKEWED = {"nll": math.inf, "brier": 2.0}


class _Rows(NamedTuple):
    # For each metric but ECE, one term a row. Their sum over the total weight is the metric, so
    # each is a mean, and a difference is the mean of the terms' differences.
    terms: dict[str, Tensor]
    claims: Claims
    predictions: Tensor


@reads_rows()
def compare(
    outputs: Mapping[str, Any],
    labels: Any,
    *,
    by: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    probabilities: Probabilities = None,
    bins: int = BINS,
    seed: int = 0,
    **description: Any,
) -> Comparison:
    """Scores named outputs on the same rows, and each against the first, with 95 % intervals.

    Args:
        outputs: Scores by name, all of one shape.
        labels: One class number a row, or with `multilabel`, a 0 or 1 for each score.
        by: A name for each row's segment, such as its region. Each is also compared on its own.
        groups: Each row's independent example, as for `fit`.
        probabilities: As in `fit`, for all the outputs, or in a dict by name.
        seed: Decides the resampling.

    The other keywords say how to read the rows, as in `fit`.

    >>> x, y = torch.tensor([[4.0, 0.0]] * 10), torch.tensor([0] * 8 + [1] * 2)
    >>> result = compare({"raw": x, "cooled": x / 3}, y)
    >>> round(result.differences["cooled"]["nll"].value, 3), result.changed["cooled"]
    (-0.318, 0)
    """
    batches = scoring.read_outputs(
        outputs, probabilities, labels, sample_weight, groups, **description
    )
    segments = {} if by is None else next(iter(batches.values())).segments(by)
    if len(segments) > MAX_SEGMENTS:
        raise ValueError(
            f"by may name up to {MAX_SEGMENTS} segments, and it names {len(segments)}. Join the "
            "small ones. For rows that are not independent, use groups."
        )
    whole = _compared(batches, bins, seed)
    for segment, rows in segments.items():
        parts = {name: batch.only(rows) for name, batch in batches.items()}
        whole.segments[segment] = _compared(parts, bins, seed)
    return whole


def _compared(batches: Mapping[str, Batch], bins: int, seed: int) -> Comparison:
    edges = equal_width(bins)
    scored = {name: _rows(batch, edges) for name, batch in batches.items()}
    baseline, *others = scored
    first = scored[baseline]
    examples = examples_of(batches[baseline])
    resampler = Resampler(examples, first.claims.weight.sum(1), seed)

    metrics = {}
    eces = {}  # for each output, that of each draw
    for name, rows in scored.items():
        mean, deviation = Diagram.of(rows.claims, examples, edges).error_by_chance()
        by_chance = Estimate(mean, mean - Z * deviation, mean + Z * deviation)
        eces[name] = resampler.absolute_sums(_gaps(rows.claims), places(rows.claims, edges).T)
        found = {metric: _estimate(resampler, metric, t) for metric, t in rows.terms.items()}
        found["ece"] = resampler.around(ece_of(rows.claims, bins), float(eces[name].std()))
        found["ece_if_calibrated"] = by_chance
        metrics[name] = {m: estimate.clipped(0, _SKEWED.get(m, 1)) for m, estimate in found.items()}

    differences = {}
    for name in others:
        ours, theirs = metrics[name], metrics[baseline]
        found = {}
        for metric, terms in scored[name].terms.items():
            interval = resampler.studentised if metric in _SKEWED else resampler.symmetric
            found[metric] = interval(terms - first.terms[metric])
        error = float((eces[name] - eces[baseline]).std())
        found["ece"] = resampler.around(ours["ece"].value - theirs["ece"].value, error)
        # A difference reaches no further than the two intervals allow.
        differences[name] = {
            m: estimate.clipped(ours[m].low - theirs[m].high, ours[m].high - theirs[m].low)
            for m, estimate in found.items()
        }
    changed = {name: int((scored[name].predictions != first.predictions).sum()) for name in others}
    count = len(examples.numbers)
    return Comparison(metrics, differences, changed, count, examples.total, examples.joined_by)


def _estimate(resampler: Resampler, metric: str, terms: Tensor) -> Estimate:
    if metric in _SKEWED:
        return resampler.studentised(terms, positive=True)
    if metric == "accuracy":
        return resampler.share(terms)
    return resampler.symmetric(terms)


def _rows(batch: Batch, edges: Tensor) -> _Rows:
    parts = []
    class_sums: Any = 0
    for chunk in batch.chunks():
        part, by_class = scoring.score(batch, chunk)
        parts.append(part)
        class_sums = class_sums + add_up(by_class, edges)
    rows = joined(parts)
    terms = rows.weighted()

    # Resampling every class's bins would take their memory for each lot, so their signs are fixed.
    bins = Bins(*class_sums)
    weights = bins.weight.sum(1)
    scales = (rows.claims.weight.sum() / weights / (weights > 0).sum()).where(weights > 0, 0)
    gaps = (_signed_gaps(scoring.score(batch, c)[1], bins, edges) for c in batch.chunks())
    terms["classwise_ece"] = torch.cat([by_class @ scales for by_class in gaps])
    if batch.binary:
        scores = torch.cat([chunk.scores[:, 1].cpu() for chunk in batch.chunks()])
        terms["auroc"] = _auroc(scores, rows.claims.happened[:, 0], rows.claims.weight[:, 0])
    return _Rows(terms, rows.claims, rows.prediction)


def _signed_gaps(claims: Claims, bins: Bins, edges: Tensor) -> Tensor:
    """Each claim's weighted gap, with its bin's sign. They add up to the bins' absolute gaps."""
    signs = torch.where(bins.confidence >= bins.correct, 1, -1).gather(1, places(claims, edges)).T
    return signs * _gaps(claims)


def _gaps(claims: Claims) -> Tensor:
    return claims.weight * (claims.probability - claims.happened.double())


def _auroc(scores: Tensor, positive: Tensor, weights: Tensor) -> Tensor:
    """DeLong's terms: the share of the other class that each row is rightly ranked against."""
    rank = dense_ranks(scores)
    positives, negatives = (rank.bincount(weights * kind) for kind in (positive, ~positive))
    below = (negatives.cumsum(0) - negatives / 2) / negatives.sum()
    above = 1 - (positives.cumsum(0) - positives / 2) / positives.sum()
    area = below @ positives / positives.sum()
    own = torch.where(positive, positives.sum(), negatives.sum()) / weights.sum()
    return weights * (area + (torch.where(positive, below[rank], above[rank]) - area) / own)
