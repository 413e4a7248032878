"""An increasing map given by a table. csrc/core/table.h describes the table."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference.weak_order import MASK_LEVEL, just_under, mask_ceiling, with_gradient_of
from order_calib.runtime import checks
from order_calib.runtime.precision import widest_type

# Simpson's rule. A panel is so narrow that more nodes would change nothing.
PANEL_STEPS = 2
# As kWidestLog in csrc/core/table.h.
_WIDEST_LOG = 80


class Panels(NamedTuple):
    """Where a table's panels lie, and where its network sees them. See csrc/core/build_table.h."""

    first_knot: int
    exponent: int
    count: int  # type: ignore[assignment]
    slope: float
    first_edge: float
    edge_step: float


def build_table(integrate: Callable[..., Tensor], like: Tensor, panels: Panels) -> Tensor:
    """The table for logits like these. `integrate` takes the limits and the steps."""
    first_knot, exponent, count, slope, first_edge, edge_step = panels
    step = 2.0**exponent
    dtype = checks.result_type(like)
    edges = torch.arange(count + 1, dtype=dtype, device=like.device) * edge_step + first_edge
    areas = integrate(edges[1:], edges[:-1], steps=PANEL_STEPS)
    slopes = (areas / edges.diff() * slope).clamp(max=torch.finfo(dtype).max ** 0.5)

    # Sums run outward from the knot nearest to zero, where the map is `slope * x`.
    zero = min(max(-first_knot, 0), count)
    rises = slopes.to(widest_type(like)) * step
    origin = rises.new_full((1,), (first_knot + zero) * step * slope)
    below = torch.cat([origin, -rises[:zero].flip(0)]).cumsum(0).flip(0)
    above = torch.cat([origin, rises[zero:]]).cumsum(0)
    values = torch.cat([below[:1], below, above[1:]]).to(dtype)
    if not like.is_cpu:
        # A parallel sum can round a later knot below an earlier one.
        values = values.cummax(0).values
    return torch.stack([values, functional.pad(slopes, (1, 1), value=slope)], 1)


def line(log_temperature: Tensor) -> Tensor:
    """Temperature scaling, as a table with no panels."""
    slope = log_temperature.neg().clamp(-_WIDEST_LOG, _WIDEST_LOG).exp()
    return functional.pad(slope.view(1), (1, 0)).expand(2, 2)


def lookup(x: Tensor, table: Tensor, dim: int, first_knot: int, exponent: int) -> Tensor:
    """The twin of `ops.lookup.lookup`."""
    x = x.to(table.dtype)
    step = 2.0**exponent
    panels = table.shape[0] - 2
    largest = torch.finfo(x.dtype).max
    values, slopes = table.unbind(1)
    caps = torch.cat([values[1:], values.new_full((1,), largest)])

    def image(v: Tensor) -> Tensor:
        knot = (v.detach() / step).clamp(first_knot - 1, first_knot + panels).floor()
        entry = (knot - (first_knot - 1)).long()
        offset = v - knot.clamp(min=first_knot) * step
        held = torch.where(knot < first_knot, offset, offset.clamp(min=0))
        value = torch.minimum(values[entry] + held * slopes[entry], caps[entry])
        # Zero, even where the value overflows, with all the line's derivatives.
        moved = table - table.detach()
        change = moved[:, 0][entry] + offset.detach() * moved[:, 1][entry]
        return with_gradient_of(change + (offset - offset.detach()) * slopes[entry], value)

    live = x > MASK_LEVEL
    top = x.detach().amax(dim, keepdim=True)
    smooth = image(torch.where(live & (x < math.inf), x, 0.0))
    top_image = image(torch.where((top > MASK_LEVEL) & (top < math.inf), top, 0.0))
    ceiling = mask_ceiling(image(top.new_full((1,), MASK_LEVEL)), top_image)

    kept = torch.where(x < top, torch.minimum(smooth, just_under(top_image)), top_image)
    mask = torch.where(top > MASK_LEVEL, torch.minimum(x, ceiling), x)
    value = torch.where(top < math.inf, torch.where(live, kept, mask), math.nan)
    change = torch.where(live & (smooth > -math.inf), smooth, 0.0)
    return with_gradient_of(change, value).contiguous()
