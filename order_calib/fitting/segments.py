"""A summary cut down to the few segments that the default fit gives a slope each."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.blend import Blend, leading_classes
from order_calib.fitting.summary import EXACT_RANKS, Summary, multiplicities, spread_ranks

# Knots in the tail, for each factor of e in the rank.
_KNOT_DENSITY = 3.5
# Rows that are differentiated at once. More would fall out of cache.
_CHUNK = 8192


@dataclasses.dataclass
class Segments:
    """What the candidates see of each row, and what its loss needs. Gaps are in temperatures."""

    knots: Tensor
    features: Tensor
    leaders: Tensor
    gaps: Tensor  # each segment's length
    label_gaps: Tensor  # the part of it that lies above the label
    counts: Tensor  # the classes that the knot under it stands for
    weights: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Segments":
        return Segments(*(getattr(self, field.name)[rows] for field in dataclasses.fields(self)))

    def chunks(self) -> list["Segments"]:
        return [self[first : first + _CHUNK] for first in range(0, len(self.gaps), _CHUNK)]

    def losses(self, slopes: Tensor) -> Tensor:
        """Each row's NLL. Segments past the last of `slopes` are a head's tail, and share it."""
        width = self.gaps.shape[1]
        if slopes.shape[1] < width:
            slopes = torch.cat([slopes, slopes[:, -1:].expand(-1, width - slopes.shape[1])], 1)
        return _Losses.apply(slopes, self)


class _Losses(torch.autograd.Function):
    """Written out, the gradient takes a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, rows: Segments) -> Tensor:
        # As a product with this, a running sum is several times faster on rows this short.
        ctx.above = slopes.new_ones(slopes.shape[1], slopes.shape[1]).triu()
        ctx.mass = ((rows.gaps * slopes) @ -ctx.above).clamp_(min=-40).exp_().mul_(rows.counts)
        ctx.rows, ctx.rest = rows, ctx.mass.sum(1)
        return ctx.rest.log1p() + (rows.label_gaps * slopes).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        below = (ctx.mass @ ctx.above.T).mul_(-1 / (1 + ctx.rest[:, None]))
        return torch.addcmul(ctx.rows.label_gaps, ctx.rows.gaps, below).mul_(grad[:, None]), None


def cut(
    summary: Summary,
    kept: Tensor,
    num_classes: int,
    head: int | None,
    slope: float,
    weights: Tensor,
) -> tuple[Segments, Blend]:
    """The segments of `summary`, whose ranks are `kept`, and an empty blend with those knots."""
    exact = max(EXACT_RANKS, head or 0)
    wanted = spread_ranks(
        num_classes, exact, max(4, round(_KNOT_DENSITY * math.log(num_classes / exact)))
    )
    columns = torch.searchsorted(kept, wanted).clamp(max=len(kept) - 1).unique()
    ranks, values = kept[columns], summary.values[:, columns]
    counts = multiplicities(ranks, num_classes)

    blend = Blend(num_classes, -1, head, len(ranks) if head is None else head + 1)
    blend.log_slope.fill_(math.log(slope))
    blend.ranks = ranks[:head].clone()
    blend.knot_weights = (
        counts / num_classes if head is None else torch.full((head + 1,), 1 / (head + 1))
    )
    above = torch.searchsorted(ranks, torch.arange(head or num_classes), right=True) - 1
    blend.segments = above.clamp(max=blend.num_knots - 2)

    knots = blend.knots(values[:, :head])
    blend.feature_scale.fill_(2.0**40)  # so that nothing is clipped
    raw = blend.features(knots) * blend.feature_scale
    blend.feature_mean, blend.feature_scale = raw.mean(0), raw.std(0) + 0.01

    live = values[:, 1:].isfinite()
    gaps = torch.where(live, values[:, :-1] - values[:, 1:], 0.0)
    # A label under the last knot that is not a mask takes that knot's slope.
    room = torch.where(functional.pad(live[:, :-1], (0, 1)), gaps, math.inf)
    label_gaps = (values[:, :-1] - summary.label_values[:, None]).clamp(min=0).minimum(room)
    leaders = leading_classes(summary.classes[:, :head])
    lengths = gaps * slope, label_gaps * slope
    return Segments(
        knots, blend.features(knots), leaders, *lengths, counts[1:] * live, weights
    ), blend
