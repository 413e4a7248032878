"""Where the default maps start: temperature scaling, unless the scores' tails defeat it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.options import Options
from order_calib.fitting.outliers import StandIn
from order_calib.fitting.summary import Choices
from order_calib.fitting.temperature import Scaling, fit_temperature
from order_calib.reference.curve import LEAST_PROBABILITY

# A bend is tried at depths that lie this factor apart, or further if there would be too many.
_FACTOR = 5.0
_MOST_TRIES = 12
# They run from the deepest label up to a small lead: one that this share of the leads is under.
_SMALL_LEADS = 0.02
# A bend must save this many nats in all, and this share of the loss.
_LEAST_NATS = 4.0
_LEAST_SHARE = 0.02
# Exact zeros are put one of these distances under the deepest other score.
_ZERO_DISTANCES = (0.5, 1, 2, 4, 8, 16)
# That score counts as at least this deep. If it is past the second depth, zeros stay as they are.
_LEAST_REACH = 2.3
_MOST_REACH = 40.0
# The choice counts so many more labels on zeros, since none so far does not mean never.
_LABELS_ON_ZEROS = 0.5
_ZERO_DEPTH = -math.log(LEAST_PROBABILITY)
# A bend is chosen on no more scores than this.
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


def fit_start(
    options: Options, choices: Choices, scaling: Scaling, stand_in: StandIn | None, least_top: float
) -> Start:
    """`least_top` is the lowest logit that leads a row."""
    start = Start(scaling.slope)
    if not options.default_maps:
        return start
    if stand_in:  # which then costs one nat more than a label at its reach
        start = Start(start.slope, stand_in.reach, min(1 / (stand_in.depth * start.slope), 1))
    if options.probabilities:
        start = _with_zeros_near(start, choices, least_top)
    if not scaling.can_improve or len(choices.counts) == 2:
        return start
    if start.leak < 1 or choices.depths.numel() > _MOST_SCORES:
        choices = choices.thinned(_MOST_SCORES).mapped(start.held)
        scaling = fit_temperature(choices)
    return _with_bend(start, choices, scaling)


def _with_zeros_near(start: Start, choices: Choices, least_top: float) -> Start:
    """An exact zero says that a probability is under those that the classifier can express, and not
    that it is 1e-38."""
    # A depth is under the top, which is itself under 1.
    least_top = min(least_top, -math.log(choices.counts.sum()))
    zeros = choices.depths > _ZERO_DEPTH + least_top - 1
    reach = max(float(choices.depths.masked_fill(zeros, 0).max()), _LEAST_REACH)
    if not choices.depths[zeros].isfinite().any() or reach > _MOST_REACH:
        return start
    # Labels on zeros may be few, so every row counts.
    least_cost = math.inf
    for distance in _ZERO_DISTANCES:
        near = Start(1.0, reach, distance / (_ZERO_DEPTH - reach), name="compressed")
        slope, loss, *_ = fit_temperature(choices.mapped(near.held))
        cost = loss + _LABELS_ON_ZEROS * slope * (reach + distance)
        if cost > least_cost:
            break
        start = near._replace(slope=slope)
        least_cost = cost
    return start


def _with_bend(start: Start, choices: Choices, straight: Scaling) -> Start:
    """Compresses depths with heavy tails, such as those of naive Bayes."""
    small = choices.lead_at(_SMALL_LEADS)
    deepest = float(choices.label_depths.max())
    if not (small and deepest):
        return start
    factor = max(_FACTOR, (deepest / small) ** (1 / _MOST_TRIES))
    onset = deepest / factor
    least = straight.loss
    needed = least - max(_LEAST_NATS, _LEAST_SHARE * least)
    # If the temperature has given up, the first bends may be no better.
    patient = least > (1 - _LEAST_SHARE) * straight.flat_loss
    while onset * factor > small:
        scale, loss, *_ = fit_temperature(choices.mapped(functools.partial(_bent, onset)))
        if loss < needed:
            start = start._replace(slope=scale / onset, bend=1 / scale, name="compressed")
            needed = loss
        if loss > least and (start.bend or not patient):
            break
        onset /= factor
        least = min(loss, least)
    return start


def _bent(onset: float, depths: Tensor) -> Tensor:
    return (depths / onset).log1p()
