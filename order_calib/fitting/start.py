"""Where the default maps start: temperature scaling, unless the scores' tails defeat it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.temperature import fit_temperature
from order_calib.reference.curve import LEAST_PROBABILITY

# The depths at which a bend may set in lie this factor apart, from the deepest label to the
# smallest gaps: those under which this share of the first gaps lies.
_FACTOR, _SMALL_GAPS, _MOST_TRIES = 5.0, 0.02, 12
# A bend must save this many nats in all, and this share of the loss.
_LEAST_NATS, _LEAST_SHARE = 4.0, 0.02
# Exact zeros are put one of these distances under the deepest other score, if that is in this
# range. The choice counts so many more labels on them, since none so far does not mean never.
_ZERO_DISTANCES, _ZERO_REACH, _LABELS_ON_ZEROS = (0.5, 1, 2, 4, 8, 16), (2.3, 40.0), 0.5
_ZERO_DEPTH = -math.log(LEAST_PROBABILITY)
_MOST_SCORES, _NO_MASS = 2**20, 80


class Start(NamedTuple):
    """Past `reach`, depths grow only at the rate `leak`. Then they are multiplied by `slope`, and
    become `log(1 + bend * depth) / bend`."""

    slope: float
    reach: float = 0.0
    leak: float = 1.0
    bend: float = 0.0
    name: str = "temperature"

    def held(self, depths: Tensor) -> Tensor:
        return torch.minimum(depths, self.reach + (depths - self.reach) * self.leak)


class Choices(NamedTuple):
    """The arguments of `fit_temperature`."""

    depths: Tensor
    label_depths: Tensor
    weights: Tensor
    counts: Tensor

    def thinned(self) -> "Choices":
        step = math.ceil(self.depths.numel() / _MOST_SCORES)
        return Choices(
            self.depths[::step], self.label_depths[::step], self.weights[::step] * step, self.counts
        )

    def loss(self, slope: float) -> float:
        mass = (self.depths * -slope).clamp(min=-_NO_MASS).exp() @ self.counts
        return float((mass.log() + self.label_depths * slope).double() @ self.weights)

    def held(self, start: Start) -> "Choices":
        return self._replace(
            depths=start.held(self.depths), label_depths=start.held(self.label_depths)
        )


def with_zeros_near(start: Start, choices: Choices) -> Start:
    """An exact zero says that a probability is under those that the classifier can express, and not
    that it is 1e-38."""
    # A depth is under the top, which is itself a little under 1.
    zeros = choices.depths > _ZERO_DEPTH - math.log(float(choices.counts.sum())) - 1
    reach = max(float(choices.depths.masked_fill(zeros, 0).max()), _ZERO_REACH[0])
    if not zeros.any() or reach > _ZERO_REACH[1]:
        return start
    # Labels on zeros may be few, so every row counts.
    tried: list[tuple[float, Start]] = []
    for distance in _ZERO_DISTANCES:
        near = Start(1.0, reach, distance / (_ZERO_DEPTH - reach), name="compressed")
        held = choices.held(near)
        slope = fit_temperature(*held).slope
        cost = held.loss(slope) + _LABELS_ON_ZEROS * slope * (reach + distance)
        if tried and cost > tried[-1][0]:
            break
        tried.append((cost, near._replace(slope=slope)))
    return tried[-1][1]


def with_bend(start: Start, choices: Choices) -> Start:
    """Compresses depths with heavy tails, such as those of naive Bayes."""
    choices = choices.thinned().held(start)
    depths, labels = choices[:2]
    first_gaps = depths[:, 1][(depths[:, 1] > 0) & depths[:, 1].isfinite()]
    if not (len(first_gaps) and labels.any()):
        return start
    straight = last = choices.loss(start.slope)
    needed = straight - max(_LEAST_NATS, _LEAST_SHARE * straight)
    high, low = (
        float(labels.max()),
        float(first_gaps.kthvalue(1 + int(_SMALL_GAPS * len(first_gaps))).values),
    )
    factor = max(_FACTOR, (high / low) ** (1 / _MOST_TRIES))
    # If the temperature has given up, the first bends may be no better.
    onset, patient = (
        high / factor,
        straight > (1 - _LEAST_SHARE) * choices.loss(start.slope * _LEAST_SHARE),
    )
    while onset * factor > low:
        bent = choices._replace(
            depths=(depths / onset).log1p(), label_depths=(labels / onset).log1p()
        )
        scale = fit_temperature(*bent).slope
        loss = bent.loss(scale)
        if loss < needed:
            start, needed = (
                start._replace(slope=scale / onset, bend=1 / scale, name="compressed"),
                loss,
            )
        if loss > last and not (patient and not start.bend):
            break
        onset, last = onset / factor, min(loss, last)
    return start
