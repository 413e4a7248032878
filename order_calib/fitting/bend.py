"""Compresses depths with heavy tails, such as those of naive Bayes, which no temperature suits."""

import math
from typing import NamedTuple

import torch

from order_calib.fitting.family import Problem
from order_calib.fitting.segments import Segments
from order_calib.fitting.summary import multiplicities
from order_calib.fitting.temperature import fit_temperature

# The depths at which the bend may set in lie this factor apart, from the deepest label to the
# smallest gaps: those under which this share of the first gaps lies.
_FACTOR, _SMALL_GAPS, _MOST_TRIES = 5.0, 0.02, 12
# A bend must save this many nats in all, and this share of the loss.
_LEAST_NATS, _LEAST_SHARE = 4.0, 0.02
_MOST_ROWS = 20_000


class Bend(NamedTuple):
    """A depth `d` becomes `log(1 + bend * slope * d) / bend`, or `slope * d` if `bend` is 0."""

    slope: float
    bend: float


def fit_bend(view: Segments, problem: Problem) -> Bend:
    rows = slice(None, None, math.ceil(len(view.gaps) / _MOST_ROWS))
    view, weights = view[rows], problem.weights[rows].double()
    labels, counts = (
        problem.summary.label_depths[rows],
        multiplicities(view.ranks, problem.num_classes),
    )
    depths = view.depths.masked_fill(torch.nn.functional.pad(view.counts == 0, (1, 0)), math.inf)
    first_gaps = view.depths[:, 1][view.depths[:, 1] > 0]
    best, least = Bend(problem.slope, 0.0), float(view.losses(view.scaled(1)).double() @ weights)
    if not (len(first_gaps) and labels.any()):
        return best
    needed, last = least - max(_LEAST_NATS, _LEAST_SHARE * least), least
    high, low = (
        float(labels.max()),
        float(first_gaps.kthvalue(1 + int(_SMALL_GAPS * len(first_gaps))).values),
    )
    factor = max(_FACTOR, (high / low) ** (1 / _MOST_TRIES))
    onset, flat = high / factor, problem.slope * float(view.depths.mean()) < 0.1
    while onset * factor > low:
        bent, bent_labels = (depths / onset).log1p(), (labels / onset).log1p()
        scale = fit_temperature(bent, bent_labels, weights, counts).slope
        losses = ((bent * -scale).clamp(min=-80).exp() @ counts).log() + bent_labels * scale
        loss = float(losses.double() @ weights)
        if loss < needed:
            best, needed = Bend(scale / onset, 1 / scale), loss
        # The loss has one minimum along the way, but may be level at first.
        if loss > last and not (flat and last == least):
            break
        onset, last = onset / factor, min(loss, last)
    return best
