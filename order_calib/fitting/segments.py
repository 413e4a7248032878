"""A summary cut down to a few segments, each of which takes one slope."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.method import Forecast
from order_calib.fitting.minimise import NO_MASS
from order_calib.fitting.problem import Problem
from order_calib.fitting.summary import kept_ranks, multiplicities, spread_ranks
from order_calib.metrics.bins import ece_of
from order_calib.metrics.scoring import Claims
from order_calib.reference.rank_slopes import WIDEST_LOG, factors, known_depths

# So many leading ranks are all knots.
_EXACT_KNOTS = 12
# After them come so many knots for each factor of e in the rank, and at least so many in all.
_KNOT_DENSITY = 3.0
_FEWEST_LATER_KNOTS = 4
# The losses work in base two: on an AMD EPYC, torch's exp2 is four times as fast as its exp.
_BITS_A_NAT = math.log2(math.e)


@dataclasses.dataclass
class Segments:
    """A `View` whose outputs are each segment's slope in `unit`s, or else their logarithms."""

    problem: Problem
    ranks: Tensor  # of the knots
    in_logs: bool
    # The rest have an entry for each row.
    depths: Tensor  # of the knots, in logits, with a mask at the depth of the last other knot
    unit: Tensor  # for each output, as a multiple of the temperature's slope
    gaps: Tensor  # each segment's length, at that slope
    label_gaps: Tensor  # the part of it that lies above the label
    counts: Tensor  # the classes that the knot under it stands for
    top: Tensor  # and that the first knot does

    @classmethod
    def cut(cls, problem: Problem, head: int | None = None) -> "Segments":
        """The last rank of a head is a knot."""
        summary = problem.summary
        width = problem.num_classes
        kept = kept_ranks(width, problem.options.head)
        later = max(_FEWEST_LATER_KNOTS, round(_KNOT_DENSITY * math.log(width / _EXACT_KNOTS)))
        wanted = spread_ranks(width, _EXACT_KNOTS, later)
        wanted = functional.pad(wanted, (0, 1), value=(head or 1) - 1)
        columns = torch.searchsorted(kept, wanted).clamp(max=len(kept) - 1).unique()
        ranks = kept[columns]
        depths = summary.depths[:, columns]

        live = depths.isfinite()
        depths = known_depths(depths, live)
        gaps = depths.diff()
        # A label under the last knot that is not a mask takes that knot's slope.
        room = torch.where(functional.pad(live[:, 1:-1], (0, 1)), gaps, math.inf)
        label_gaps = (summary.label_depths[:, None] - depths[:, :-1]).clamp(min=0).minimum(room)
        return cls(
            problem,
            ranks,
            in_logs=False,
            depths=depths,
            unit=torch.ones_like(gaps),
            gaps=gaps * problem.slope,
            label_gaps=label_gaps * live[:, :-1] * problem.slope,
            counts=multiplicities(ranks, width)[1:] * live[:, 1:],
            top=gaps.new_ones(len(gaps)),
        )

    def __getitem__(self, rows: Tensor | slice) -> "Segments":
        """Some rows, for their `losses` alone."""
        names = "gaps", "label_gaps", "counts", "top"
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in names})

    def in_logs_of(self, unit: Tensor) -> "Segments":
        slopes = self.with_tail(unit)
        gaps = self.gaps * slopes
        label_gaps = self.label_gaps * slopes
        return dataclasses.replace(self, in_logs=True, unit=unit, gaps=gaps, label_gaps=label_gaps)

    def without_absent_classes(self) -> "Segments":
        """See `Problem.absences`."""
        chances = self.problem.absences().exp()[self._leading()]
        rest = functional.pad(chances, (-1, len(self.ranks) - chances.shape[1]), value=1)
        return dataclasses.replace(self, counts=self.counts * rest, top=chances[:, 0])

    def _leading(self) -> Tensor:
        """The classes of the knots that no rank lies between."""
        count = int((self.ranks == torch.arange(len(self.ranks))).sum())
        return self.problem.summary.classes[:, :count]

    def with_tail(self, outputs: Tensor) -> Tensor:
        """The segments under a head all take the last output."""
        count = self.gaps.shape[1] - outputs.shape[-1]
        if not count:
            return outputs
        return torch.cat([outputs, outputs[..., -1:].expand(*outputs.shape[:-1], count)], -1)

    def scaled(self, factor: float) -> Tensor:
        slopes = factor / self.unit
        return slopes.log() if self.in_logs else slopes

    def losses(self, outputs: Tensor) -> Tensor:
        """The outputs may have an axis of folds before the rows."""
        return _Losses.apply(self.with_tail(outputs), self)

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        """Of one class at each knot."""
        drops = self.gaps * self.with_tail(factors(outputs) if self.in_logs else outputs)
        logits = -drops.cumsum(1).clamp(max=NO_MASS).where(self.counts > 0, NO_MASS)
        total = (logits.exp() * self.counts).sum(1, keepdim=True).log1p()
        return functional.pad(logits, (1, 0)) - total

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        """The NLL and Brier score of `metrics` need whole rows, which a summary does not keep.

        Here each knot stands for the classes around it, so in wide rows these are estimates.
        """
        summary = self.problem.summary
        p = self._log_probabilities(outputs).exp().double()
        losses = self.losses(outputs).double()
        weights = weights.double() / weights.sum()
        squares = p[:, 0].square() + (p[:, 1:].square() * self.counts).sum(1)
        return {
            "nll": float(losses @ weights),
            "brier": float((squares - 2 * losses.neg().exp() + 1) @ weights),
            "ece": ece_of(Claims(p[:, 0], summary.classes[:, 0] == summary.labels, weights)),
        }

    def forecast(self, outputs: Tensor) -> Forecast:
        classes = self._leading()
        logs = self._log_probabilities(outputs)[:, : classes.shape[1]]
        return Forecast.leading(logs, classes, self.problem)


class _Losses(torch.autograd.Function):
    """Written out, the gradient takes a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, rows: Segments) -> Tensor:
        slopes = outputs
        if rows.in_logs:
            slopes = outputs.clamp(-WIDEST_LOG, WIDEST_LOG).mul_(_BITS_A_NAT).exp2_()
        # As products, sums are several times faster on rows this short.
        ctx.above = slopes.new_ones(slopes.shape[-1], slopes.shape[-1]).triu()
        drops = (rows.gaps * slopes).clamp_(max=NO_MASS)
        bits = (drops @ (-_BITS_A_NAT * ctx.above)).clamp_(min=-_BITS_A_NAT * NO_MASS)
        ctx.mass = bits.exp2_().mul_(rows.counts)
        ctx.total = ctx.mass @ ctx.above[0] + rows.top
        label_drops = rows.label_gaps * slopes
        ctx.lengths = (drops, label_drops) if rows.in_logs else (rows.gaps, rows.label_gaps)
        return ctx.total.log() + label_drops @ ctx.above[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gaps, label_gaps = ctx.lengths
        below = (ctx.mass @ ctx.above.T).mul_(gaps).mul_((-grad / ctx.total)[..., None])
        return below.addcmul_(label_gaps, grad[..., None]), None
