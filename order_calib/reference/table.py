"""An increasing map given by a table. csrc/core/table.h describes the table."""

import math

import torch
from torch import Tensor

from order_calib.reference.weak_order import MASK_LEVEL, just_under, mask_ceiling, with_gradient_of


def lookup(x: Tensor, table: Tensor, dim: int, first_knot: int, exponent: int) -> Tensor:
    """The twin of `ops.lookup.lookup`."""
    x = x.to(table.dtype)
    step, panels, largest = 2.0**exponent, table.shape[0] - 2, torch.finfo(x.dtype).max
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

    live, top = x > MASK_LEVEL, x.detach().amax(dim, keepdim=True)
    smooth = image(torch.where(live & (x < math.inf), x, 0.0))
    top_image = image(torch.where((top > MASK_LEVEL) & (top < math.inf), top, 0.0))
    ceiling = mask_ceiling(image(top.new_full((1,), MASK_LEVEL)), top_image)

    kept = torch.where(x < top, torch.minimum(smooth, just_under(top_image)), top_image)
    mask = torch.where(top > MASK_LEVEL, torch.minimum(x, ceiling), x)
    value = torch.where(top < math.inf, torch.where(live, kept, mask), math.nan)
    change = torch.where(live & (smooth > -math.inf), smooth, 0.0)
    return with_gradient_of(change, value).contiguous()
