"""A summary cut down to a few segments, each of which takes one slope."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.family import Problem
from order_calib.fitting.summary import kept_ranks, multiplicities, spread_ranks
from order_calib.reference.rank_slopes import WIDEST_LOG, known_depths

# The leading ranks that are all knots, and then the knots for each factor of e in the rank.
_EXACT_KNOTS, _KNOT_DENSITY, _FEWEST_LATER_KNOTS = 12, 3.0, 4
# Rows that are differentiated at once. More would fall out of cache.
_CHUNK = 8192
_NO_MASS, _BINS = 40, 15


@dataclasses.dataclass
class Segments:
    """A `View` whose outputs are each segment's slope, as a multiple of the temperature's."""

    ranks: Tensor  # of the knots
    depths: Tensor  # of the knots, in logits, with a mask at the depth of the last other knot
    gaps: Tensor  # each segment's length, in temperatures
    label_gaps: Tensor  # the part of it that lies above the label
    counts: Tensor  # the classes that the knot under it stands for
    right: Tensor  # whether the row's prediction is

    @classmethod
    def cut(cls, problem: Problem, head: int | None = None) -> "Segments":
        """The last rank of a head is a knot."""
        summary, width = problem.summary, problem.num_classes
        kept = kept_ranks(width, problem.settings.head)
        later = max(_FEWEST_LATER_KNOTS, round(_KNOT_DENSITY * math.log(width / _EXACT_KNOTS)))
        wanted = functional.pad(
            spread_ranks(width, _EXACT_KNOTS, later), (0, 1), value=(head or 1) - 1
        )
        columns = torch.searchsorted(kept, wanted).clamp(max=len(kept) - 1).unique()
        ranks, depths = kept[columns], summary.depths[:, columns]

        live = depths.isfinite()
        depths = known_depths(depths, live)
        gaps = depths.diff()
        # A label under the last knot that is not a mask takes that knot's slope.
        room = torch.where(functional.pad(live[:, 1:-1], (0, 1)), gaps, math.inf)
        label_gaps = (summary.label_depths[:, None] - depths[:, :-1]).clamp(min=0).minimum(
            room
        ) * live[:, :-1]
        counts = multiplicities(ranks, width)[1:] * live[:, 1:]
        right = summary.classes[:, 0] == summary.labels
        return cls(ranks, depths, gaps * problem.slope, label_gaps * problem.slope, counts, right)

    def __getitem__(self, rows: Tensor | slice) -> "Segments":
        return Segments(self.ranks, *(t[rows] for t in list(vars(self).values())[1:]))

    def chunks(self) -> list[slice]:
        return [slice(first, first + _CHUNK) for first in range(0, len(self.gaps), _CHUNK)]

    def scaled(self, factor: float) -> Tensor:
        return torch.full_like(self.gaps, factor)

    def losses(self, outputs: Tensor) -> Tensor:
        """The slopes may have an axis of folds before the rows."""
        return _Losses.apply(outputs, self, False)

    def losses_of_logs(self, log_slopes: Tensor) -> Tensor:
        return _Losses.apply(log_slopes, self, True)

    def times(self, slopes: Tensor) -> "Segments":
        return dataclasses.replace(
            self, gaps=self.gaps * slopes, label_gaps=self.label_gaps * slopes
        )

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        mass = (self.gaps * outputs).cumsum(1).clamp(max=_NO_MASS).neg().exp().double()
        losses, weights = self.losses(outputs).double(), weights.double() / weights.sum()
        confidence = 1 / (1 + (mass * self.counts).sum(1))
        squares = confidence.square() * (1 + (mass.square() * self.counts).sum(1))
        bins = (confidence * _BINS).ceil().long().clamp(1, _BINS)
        return {
            "nll": float(losses @ weights),
            "brier": float((squares - 2 * losses.neg().exp() + 1) @ weights),
            "ece": float(bins.bincount((confidence - self.right.double()) * weights).abs().sum()),
        }


class _Losses(torch.autograd.Function):
    """Written out, the gradient takes a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, rows: Segments, are_logs: bool) -> Tensor:
        slopes = given.clamp(-WIDEST_LOG, WIDEST_LOG).exp_() if are_logs else given
        # As products, sums are several times faster on rows this short.
        ctx.above = slopes.new_ones(slopes.shape[-1], slopes.shape[-1]).triu()
        drops = (rows.gaps * slopes).clamp_(max=_NO_MASS)
        ctx.mass = (drops @ -ctx.above).clamp_(min=-_NO_MASS).exp_().mul_(rows.counts)
        ctx.rest, label_drops = ctx.mass @ ctx.above[0], rows.label_gaps * slopes
        ctx.lengths = (drops, label_drops) if are_logs else (rows.gaps, rows.label_gaps)
        return ctx.rest.log1p() + label_drops @ ctx.above[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gaps, label_gaps = ctx.lengths
        below = (ctx.mass @ ctx.above.T).mul_(gaps).mul_((-grad / (1 + ctx.rest))[..., None])
        return below.addcmul_(label_gaps, grad[..., None]), None, None
