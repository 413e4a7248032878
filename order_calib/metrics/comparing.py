"""Several outputs scored on the same rows, with the uncertainty of each figure."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.data.independence.examples import examples_of
from order_calib.data.independence.student import Z
from order_calib.data.labelled import Batch
from order_calib.metrics import scoring
from order_calib.metrics.bins import Bins, Curve, add_up, equal_width, places
from order_calib.metrics.comparison import Comparison
from order_calib.metrics.intervals import Estimate, Resampler
from order_calib.metrics.scoring import Claims, Probabilities

MAX_SEGMENTS = 1000
_HIGHEST = {"nll": math.inf, "brier": 2.0}


class _Rows(NamedTuple):
    # For each metric but ECE, one term a row. Their sum over the total weight is the metric, so
    # each is a mean, and a difference is the mean of the terms' differences.
    terms: dict[str, Tensor]
    claims: Claims
    predictions: Tensor


def compare(
    outputs: Mapping[str, Any],
    labels: Any,
    *,
    by: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    probabilities: Probabilities = None,
    multilabel: bool = False,
    dim: int = -1,
    ignore_index: int | None = -100,
    bins: int = 15,
    seed: int = 0,
) -> Comparison:
    """Scores named outputs on the same rows, and each against the first, with 95 % intervals.

    Args:
        outputs: Scores by name, all of one shape.
        labels: One class number a row, or with `multilabel`, a 0 or 1 for each score.
        by: A name for each row's segment, such as its region. Each is also compared on its own.
        groups: Each row's independent example, as for `fit`.
        probabilities: As in `Accumulator`, for all the outputs, or in a dict by name.
        seed: Decides the resampling.

    >>> x, y = torch.tensor([[4.0, 0.0]] * 10), torch.tensor([0] * 8 + [1] * 2)
    >>> result = compare({"raw": x, "cooled": x / 3}, y)
    >>> round(result.differences["cooled"]["nll"].value, 3), result.changed["cooled"]
    (-0.318, 0)
    """
    edges = equal_width(bins)
    reading = {"dim": dim, "ignore_index": ignore_index, "multilabel": multilabel}
    batches = scoring.named_batches(
        outputs, probabilities, labels, sample_weight, groups, **reading
    )
    segments = {} if by is None else next(iter(batches.values()))[0].segments(by)
    if len(segments) > MAX_SEGMENTS:
        raise ValueError(
            f"by may name up to {MAX_SEGMENTS} segments, and it names {len(segments)}. Join the "
            "small ones. For rows that are not independent, use groups."
        )
    whole = _compared(batches, edges, seed)
    parts = {
        segment: {name: (batch.only(rows), False) for name, (batch, _) in batches.items()}
        for segment, rows in segments.items()
    }
    return dataclasses.replace(
        whole, segments={segment: _compared(part, edges, seed) for segment, part in parts.items()}
    )


def _compared(
    batches: Mapping[str, tuple[Batch, bool | None]], edges: Tensor, seed: int
) -> Comparison:
    scored = {}
    for name, (batch, said) in batches.items():
        with scoring.naming(name, len(batches)):
            scored[name] = _rows(batch, said, edges)
    baseline, *others = scored
    first, examples = scored[baseline], examples_of(batches[baseline][0])
    resampler = Resampler(examples, first.claims.weight.sum(1), seed)

    metrics, differences, changed, draws = {}, {}, {}, {}
    for name, rows in scored.items():
        curve = Curve.of(rows.claims, examples, edges)
        mean, deviation = curve.error_by_chance()
        by_chance = Estimate(mean, mean - Z * deviation, mean + Z * deviation)
        draws[name] = resampler.absolute_sums(_gaps(rows.claims), places(rows.claims, edges).T)
        metrics[name] = {m: _estimate(resampler, m, terms) for m, terms in rows.terms.items()} | {
            "ece": resampler.around(curve.error(), float(draws[name].std())).clipped(0, 1),
            "ece_if_calibrated": by_chance.clipped(0, 1),
        }
    for name in others:
        ours, theirs = metrics[name], metrics[baseline]
        found = {
            m: (resampler.studentised if m in _HIGHEST else resampler.symmetric)(t - first.terms[m])
            for m, t in scored[name].terms.items()
        }
        error = float((draws[name] - draws[baseline]).std())
        found["ece"] = resampler.around(ours["ece"].value - theirs["ece"].value, error)
        # A difference reaches no further than the two intervals allow.
        differences[name] = {
            m: estimate.clipped(ours[m].low - theirs[m].high, ours[m].high - theirs[m].low)
            for m, estimate in found.items()
        }
        changed[name] = int((scored[name].predictions != first.predictions).sum())
    count = len(examples.numbers)
    return Comparison(metrics, differences, changed, count, examples.total, examples.joined_by)


def _estimate(resampler: Resampler, metric: str, terms: Tensor) -> Estimate:
    if metric in _HIGHEST:
        return resampler.studentised(terms, positive=True).clipped(0, _HIGHEST[metric])
    if metric == "accuracy":
        return resampler.share(terms)
    return resampler.symmetric(terms).clipped(0, 1)


def _rows(batch: Batch, said: bool | None, edges: Tensor) -> _Rows:
    parts: dict[str, list[Tensor]] = {"accuracy": [], "nll": [], "brier": []}
    claims, predictions, scores, class_sums = [], [], [], torch.zeros((), device="cpu")
    for chunk, rows in scoring.score_all(batch, said):
        for name, found in parts.items():
            found.append((getattr(rows, name) * rows.claims.weight).sum(1))
        claims.append(rows.claims)
        predictions.append(rows.prediction)
        class_sums = class_sums + add_up(rows.classes, edges)
        if batch.binary:
            scores.append(chunk.scores[:, 1].cpu())
    terms, whole = {name: torch.cat(found) for name, found in parts.items()}, scoring.joined(claims)

    # Resampling every class's bins would take their memory for each lot, so their signs are fixed.
    classes = Bins(*class_sums)
    weights = classes.weight.sum(1)
    scales = (whole.weight.sum() / weights / (weights > 0).sum()).where(weights > 0, 0)
    terms["classwise_ece"] = torch.cat(
        [
            _signed_gaps(scoring.score(batch, c).classes, classes, edges) @ scales
            for c in batch.chunks()
        ]
    )
    if batch.binary:
        terms["auroc"] = _auroc(torch.cat(scores), whole.happened[:, 0], whole.weight[:, 0])
    return _Rows(terms, whole, torch.cat(predictions))


def _signed_gaps(claims: Claims, bins: Bins, edges: Tensor) -> Tensor:
    """Each claim's weighted gap, with its bin's sign. They add up to the bins' absolute gaps."""
    signs = torch.where(bins.confidence >= bins.correct, 1, -1).gather(1, places(claims, edges)).T
    return signs * _gaps(claims)


def _gaps(claims: Claims) -> Tensor:
    return claims.weight * (claims.probability - claims.happened.double())


def _auroc(scores: Tensor, positive: Tensor, weights: Tensor) -> Tensor:
    """DeLong's terms: the share of the other class that each row is rightly ranked against."""
    rank = scores.unique(return_inverse=True)[1]
    positives, negatives = (rank.bincount(weights * kind) for kind in (positive, ~positive))
    below = (negatives.cumsum(0) - negatives / 2) / negatives.sum()
    above = 1 - (positives.cumsum(0) - positives / 2) / positives.sum()
    area = below @ positives / positives.sum()
    own = torch.where(positive, positives.sum(), negatives.sum()) / weights.sum()
    return weights * (area + (torch.where(positive, below[rank], above[rank]) - area) / own)
