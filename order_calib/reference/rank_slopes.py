"""The slopes of the default calibrator. csrc/core/rank_slopes.h is the same in C++.

A row is seen only through its depths under the top, at a few ranks, its knots. Every gap between
two knots has one slope, and the slope's logarithm is linear in the weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The row sets the slopes at this many controls along the ranks.
CONTROLS = 3
# A class has a weight for each control when it is first, and these three beside a leading gap.
ABOVE, BELOW, BIAS = range(CONTROLS, CONTROLS + 3)
CLASS_WEIGHTS = BIAS + 1
# These only keep the arithmetic finite.
_DEEPEST = 1e30
_LEAST_RATIO = 1e-12
WIDEST_LOG = 40.0


class Sizes(NamedTuple):
    segments: int  # one less than the knots
    row_ramps: int
    gap_ramps: int
    class_gaps: int  # the leading gaps whose classes count

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the fields of `Weights`."""
        segments, rows, gaps, _ = self
        return [
            (),
            (),
            (),
            (),
            (segments, CONTROLS),
            (rows, 2),
            (gaps, 2),
            (rows + 1, CONTROLS),
            (gaps,),
        ]

    def weights(self) -> int:
        return sum(map(math.prod, self.shapes()))


class Weights(NamedTuple):
    """A ramp is a value held between two edges. The last two fields may have an axis of folds."""

    log_slope: Tensor  # depths are multiplied by the slope first
    reach: Tensor
    leak: Tensor  # past `reach`, they grow at only this rate
    bend: Tensor  # and then they become log(1 + bend * depth) / bend
    basis: Tensor  # each control's share in each segment
    row_edges: Tensor
    gap_edges: Tensor
    row_weights: Tensor  # from each row ramp, and last from 1, to each control
    gap_weights: Tensor

    @classmethod
    def unpack(cls, flat: Tensor, sizes: Sizes) -> "Weights":
        shapes = sizes.shapes()
        parts = flat.split([math.prod(shape) for shape in shapes])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))

    def pack(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])


class Features(NamedTuple):
    """What the weights act on."""

    secants: Tensor  # (..., segments): the slopes of `leak` and `bend`
    row_ramps: Tensor  # (..., row_ramps + 1), of the depths at some knots
    gap_ramps: Tensor  # (..., segments, gap_ramps), of each segment's own depth
    closeness: Tensor  # (..., class_gaps): 1 at a tie, where a bias matters most
    classes: Tensor  # (..., class_gaps + 1)


def bend_depths(depths: Tensor, bend: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes of `log(1 + bend * depth) / bend` between knots, and its values at them."""
    gaps = depths[..., 1:] - depths[..., :-1]
    tangents = 1 / (1 + bend.abs() * depths[..., :-1])
    ratios = (bend.abs() * gaps * tangents).clamp(min=_LEAST_RATIO)
    secants = tangents * log1p(ratios) / ratios
    return secants, functional.pad((gaps * secants).cumsum(-1), (1, 0))


def log1p(x: Tensor) -> Tensor:
    """ONNX has only `log(1 + x)`, which loses a small `x`."""
    if not torch.onnx.is_in_onnx_export():
        return x.log1p()
    return torch.where(x < 0.01, x * (1 - x * (1 / 2 - x / 3)), x.log1p())


def features_of(depths: Tensor, classes: Tensor, ramp_knots: Tensor, weights: Weights) -> Features:
    """`depths` are those of the knots, with a mask at the depth of the last other knot."""
    scaled = (depths * weights.log_slope.exp()).clamp(max=_DEEPEST)
    reach = weights.reach.abs()
    held = torch.where(scaled < reach, scaled, reach + (scaled - reach) * weights.leak.abs())
    gaps = scaled[..., 1:] - scaled[..., :-1]
    kept = torch.where(
        gaps > 0, (held[..., 1:] - held[..., :-1]) / torch.where(gaps > 0, gaps, 1.0), 1.0
    )
    secants, bent = bend_depths(held, weights.bend)
    logs = bent.log1p()
    count = classes.shape[-1] - 1
    row_ramps = logs.index_select(-1, ramp_knots).clamp(*weights.row_edges.unbind(1))
    middles = (logs[..., :-1] + logs[..., 1:]) / 2
    return Features(
        secants * kept,
        functional.pad(row_ramps, (0, 1), value=1.0),
        middles[..., None].clamp(*weights.gap_edges.unbind(1)),
        (1 + (bent[..., 1 : count + 1] - bent[..., :count])).reciprocal().square(),
        # Flattening a slice would fix the batch size of a program that is exported from one row.
        classes.clone(memory_format=torch.contiguous_format),
    )


def log_factors(features: Features, weights: Weights, class_weights: Tensor | None) -> Tensor:
    """How far each segment's slope is from the bend's. Rows are (rows, ...), after any folds."""
    # One product for all folds is several times faster than one for each.
    by_control = weights.row_weights.mT
    controls = by_control.flatten(0, -2) @ features.row_ramps.T
    controls = controls.unflatten(0, by_control.shape[:-1]).mT
    if features.gap_ramps.shape[-1]:
        by_depth = torch.tensordot(weights.gap_weights, features.gap_ramps, ([-1], [-1]))
    else:  # ONNX cannot load a product over an empty axis
        by_depth = controls.new_zeros(*controls.shape[:-1], len(weights.basis))
    if class_weights is None:
        return _plus_product(by_depth, controls, weights.basis.T)

    classes = features.classes

    def own(column: int) -> Tensor:
        table = class_weights[..., column]
        flat = table.gather(-1, classes.view(-1).expand(*table.shape[:-1], -1))
        return flat.view(*table.shape[:-1], *classes.shape)

    controls = controls + class_weights[..., :CONTROLS].index_select(-2, classes[:, 0])
    bias = own(BIAS)
    by_class = (
        own(ABOVE)[..., :-1]
        + own(BELOW)[..., 1:]
        + (bias[..., :-1] - bias[..., 1:]) * features.closeness
    )
    leading = torch.eye(
        by_class.shape[-1], weights.basis.shape[0], dtype=controls.dtype, device=controls.device
    )
    return _plus_product(
        by_depth, torch.cat([controls, by_class], -1), torch.cat([weights.basis.T, leading])
    )


def _plus_product(total: Tensor, rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.addmm(total.flatten(0, -2), rows.flatten(0, -2), matrix).view_as(total)


def factors(logs: Tensor) -> Tensor:
    return logs.clamp(-WIDEST_LOG, WIDEST_LOG).exp()


def known_depths(depths: Tensor, live: Tensor) -> Tensor:
    """Gives each masked knot the depth of the last other one."""
    return torch.where(live, depths, torch.where(live, depths, 0.0).amax(-1, keepdim=True))
