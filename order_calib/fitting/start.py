"""Where the default maps start: temperature scaling, unless the scores' tails defeat it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.outliers import StandIn
from order_calib.fitting.summary import Choices
from order_calib.fitting.temperature import Temperature, fit_temperature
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
_MOST_SCORES = 2**20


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


def adapted_start(
    temperature: Temperature, choices: Choices, stand_in: StandIn | None, least_top: float | None
) -> Start:
    """For probabilities, `least_top` is the logarithm of the smallest that leads a row."""
    start = Start(temperature.slope)
    if stand_in:  # which then costs one nat more than a label at its reach
        start = Start(start.slope, stand_in.reach, min(1 / (stand_in.depth * start.slope), 1))
    if least_top is not None:
        start = _with_zeros_near(start, choices, least_top)
    if not temperature.can_improve or len(choices.counts) == 2:
        return start
    if start.leak < 1 or choices.depths.numel() > _MOST_SCORES:
        choices = choices.thinned(_MOST_SCORES).mapped(start.held)
        temperature = fit_temperature(choices)
    return _with_bend(start, choices, temperature)


def _with_zeros_near(start: Start, choices: Choices, least_top: float) -> Start:
    """An exact zero says that a probability is under those that the classifier can express, and not
    that it is 1e-38."""
    # A depth is under the top, which is itself under 1.
    least_top = min(least_top, -math.log(choices.counts.sum()))
    zeros = choices.depths > _ZERO_DEPTH + least_top - 1
    reach = max(float(choices.depths.masked_fill(zeros, 0).max()), _ZERO_REACH[0])
    if not choices.depths[zeros].isfinite().any() or reach > _ZERO_REACH[1]:
        return start
    # Labels on zeros may be few, so every row counts.
    tried: list[tuple[float, Start]] = []
    for distance in _ZERO_DISTANCES:
        near = Start(1.0, reach, distance / (_ZERO_DEPTH - reach), name="compressed")
        slope, loss, *_ = fit_temperature(choices.mapped(near.held))
        cost = loss + _LABELS_ON_ZEROS * slope * (reach + distance)
        if tried and cost > tried[-1][0]:
            break
        tried.append((cost, near._replace(slope=slope)))
    return tried[-1][1]


def _with_bend(start: Start, choices: Choices, straight: Temperature) -> Start:
    """Compresses depths with heavy tails, such as those of naive Bayes."""
    first_gaps, deepest = choices.first_gaps(), float(choices.label_depths.max())
    if not (len(first_gaps) and deepest):
        return start
    small = float(first_gaps.kthvalue(1 + int(_SMALL_GAPS * len(first_gaps))).values)
    factor = max(_FACTOR, (deepest / small) ** (1 / _MOST_TRIES))
    onset, last = deepest / factor, straight.loss
    needed = last - max(_LEAST_NATS, _LEAST_SHARE * last)
    # If the temperature has given up, the first bends may be no better.
    patient = last > (1 - _LEAST_SHARE) * straight.flat_loss
    while onset * factor > small:
        scale, loss, *_ = fit_temperature(choices.mapped(functools.partial(_bent, onset)))
        if loss < needed:
            start = start._replace(slope=scale / onset, bend=1 / scale, name="compressed")
            needed = loss
        if loss > last and (start.bend or not patient):
            break
        onset, last = onset / factor, min(loss, last)
    return start


def _bent(onset: float, depths: Tensor) -> Tensor:
    return (depths / onset).log1p()
