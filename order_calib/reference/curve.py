"""A rising, piecewise linear map for each label. csrc/core/curve.h is the same in C++."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference.weak_order import MARGIN, with_finite_gradient_of, with_gradient_of

# A probability under this is read as this.
LEAST_PROBABILITY = torch.finfo(torch.float32).tiny
# A probability this far outside 0 to 1 has only been rounded.
OVERSHOOT = 1e-3


def is_valid(x: Tensor, probabilities: bool) -> Tensor:
    """Whether each score can be served. One that cannot makes its row NaN."""
    return (x < math.inf) & (x >= -OVERSHOOT) if probabilities else x < math.inf


def log_odds(probabilities: Tensor) -> Tensor:
    """Finite from 0 to 1, and NaN outside."""
    sides = torch.stack([probabilities, 1 - probabilities])
    logs = torch.where(sides < -OVERSHOOT, math.nan, sides.clamp(min=LEAST_PROBABILITY).log())
    return logs[0] - logs[1]


def edges(knots: Tensor) -> tuple[Tensor, Tensor]:
    """Where each piece starts and ends. The outer two have no end."""
    largest = torch.finfo(knots.dtype).max
    starts = functional.pad(knots, (1, 0), value=-largest)
    ends = functional.pad(knots, (0, 1), value=largest)
    return starts, ends


def curve(
    z: Tensor, knots: Tensor, log_slopes: Tensor, offsets: Tensor, mask_level: float
) -> Tensor:
    """Maps (..., labels) scores. `offsets` are the images of 0, which nothing else shares.

    Each piece adds its slope times the part of it that lies between 0 and the score. Every term
    rises with the score, so their sum never falls, however it is rounded.
    """
    rise = torch.zeros_like(z)
    starts, ends = edges(knots)
    slopes = log_slopes.exp().unbind(-1)
    for low, high, slope in zip(starts.unbind(-1), ends.unbind(-1), slopes, strict=True):
        # On a knot the gradient is that of the piece above.
        held = torch.where(z < low, low, torch.where(z < high, z, high))
        rise = rise + slope * (held - torch.zeros_like(low).clamp(low, high))
    apart = torch.where(z < 0, rise.clamp(max=-MARGIN), 0.0)
    apart = torch.where(z > 0, rise.clamp(min=MARGIN), apart)
    out = with_finite_gradient_of(rise, apart) + offsets
    out = torch.where(z > mask_level, out, torch.minimum(out, z).detach())
    return torch.where(z < math.inf, out, z.detach())


def two_columns(
    x: Tensor, curves: tuple[Tensor, Tensor, Tensor], probabilities: bool, mask_level: float
) -> Tensor:
    """Maps the difference of two classes' logits, along the last axis. The larger result is 0."""
    valid = is_valid(x, probabilities)
    live = x > (-math.inf if probabilities else mask_level)
    largest = torch.finfo(x.dtype).max
    first, second = torch.where((live & valid).all(-1, keepdim=True), x, 1.0).split(1, -1)
    z = (second - first).clamp(-largest, largest)
    if probabilities:
        odds = second.clamp(min=LEAST_PROBABILITY).log() - first.clamp(min=LEAST_PROBABILITY).log()
        z = with_gradient_of(odds, torch.where(odds == 0, z, odds))
    ahead = curve(z, *curves, -math.inf)
    # At a tie the gradient is that of the stable order, where the first is ahead.
    out = torch.where(ahead > 0, functional.pad(-ahead, (0, 1)), functional.pad(ahead, (1, 0)))
    return torch.where(valid.all(-1, keepdim=True), torch.where(live, out, x.detach()), math.nan)
