"""Selecting a row's head, and writing the row from it. csrc/core/tail.h is the same in C++."""

import torch
from torch import Tensor

from order_calib.reference.rows import sort
from order_calib.reference.weak_order import (
    MASK_LEVEL,
    just_under,
    mask_ceiling,
    product_change,
    with_gradient_of,
)
from order_calib.runtime import checks


def top(x: Tensor, k: int) -> Tensor:
    """The twin of `ops.top.top`."""
    x = x.detach().to(checks.result_type(x))
    values, indices = x.topk(k)
    if torch.onnx.is_in_onnx_export():
        return indices
    # topk may pick any of the ties at its edge. Pick again by class: all above it, then the first.
    edge = values[..., -1:]
    width = x.shape[-1]
    earliness = torch.arange(width, 0, -1, dtype=torch.int32, device=x.device)
    tied = (x == edge) | (x.isnan() & edge.isnan())
    above = (x > edge) | x.isnan()
    priority = torch.where(tied, earliness, above * (earliness + width))
    chosen = priority.topk(k).indices
    return chosen.gather(-1, sort(x.gather(-1, chosen))[1])


def tail(x: Tensor, indices: Tensor, heights: Tensor, slope: Tensor, edge: Tensor) -> Tensor:
    """Writes rows whose heads have `heights`, and continues each from its `edge` with one slope.

    The edge is the head's last logit, in the type of the heights. Its gradient largely cancels
    against theirs, which must not happen in a half type.
    """
    x = x.to(heights.dtype)
    base = heights[..., -1:]
    largest = torch.finfo(x.dtype).max

    def line(v: Tensor) -> Tensor:
        fallen = base - (edge - v).clamp(max=largest) * slope
        return torch.where(v < edge, torch.minimum(fallen, just_under(base)), base)

    ceiling = mask_ceiling(line(torch.full_like(edge, MASK_LEVEL)), heights[..., :1])
    live = x > MASK_LEVEL
    value = torch.where(live, line(x), torch.minimum(x, ceiling))
    gap = torch.where(live & (x <= edge), edge - x, 0.0).clamp(max=largest)
    change = base - base.detach() - product_change(gap, slope)
    return with_gradient_of(torch.where(live, change, 0.0), value).scatter(-1, indices, heights)
