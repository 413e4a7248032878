"""The order-preserving op and its two halves. csrc/core/walk.h explains the walk."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference.repair import repair
from order_calib.reference.weak_order import product_change
from order_calib.runtime import checks
from order_calib.runtime.precision import widest_type


class Sorted(NamedTuple):
    """What `sort` returns."""

    values: Tensor
    indices: Tensor


def sort(x: Tensor, *, dim: int = -1) -> Sorted:
    """The twin of `order_calib.sort`."""
    dim = checks.check_rows("x", x, dim)
    x = x.to(checks.result_type(x))
    if torch.onnx.is_in_onnx_export():
        # ONNX has no other sort, and this one is stable.
        values, indices = x.topk(x.shape[dim], dim)
    else:
        values, indices = torch.sort(x, dim=dim, descending=True, stable=True)
    return Sorted(values.contiguous(), indices.contiguous())


def order_preserving(
    x: Tensor,
    m: Tensor,
    *,
    dim: int = -1,
    gate: checks.Gate = "abs",
    activation: str | None = None,
    anchor: str = "top",
) -> Tensor:
    """The twin of `order_calib.order_preserving`."""
    m = checks.prepare_m("x", x, m, checks.check_rows("x", x, dim))
    values, indices = sort(x, dim=dim)
    return cumsum_unsort(
        values, indices, m, dim=dim, gate=gate, activation=activation, anchor=anchor
    )


def cumsum_unsort(
    values: Tensor,
    indices: Tensor,
    m: Tensor,
    *,
    dim: int = -1,
    gate: checks.Gate = "abs",
    activation: str | None = None,
    anchor: str = "top",
) -> Tensor:
    """The twin of `order_calib.cumsum_unsort`."""
    dim = checks.check_rows("values", values, dim)
    checks.check_indices(values, indices)
    checks.check_formula(gate, activation, anchor)
    m = checks.prepare_m("values", values, m, dim)

    dtype = checks.result_type(values)
    y, m, indices = (t.movedim(dim, -1) for t in (values.to(dtype), m.to(dtype), indices))
    bounded = indices.clamp(0, y.shape[-1] - 1)
    spoiled = ~((y < math.inf) & (m < math.inf) & (bounded == indices)).all(-1, keepdim=True)
    skipped = (y == -math.inf) | spoiled
    m = torch.where(spoiled, 0.0, m)

    if anchor == "top":
        f = _walk(y, skipped, m[..., -1:], m[..., :-1], gate, activation)
    else:
        offset = -m[..., -1:]
        slopes = m[..., :-1].flip(-1)
        f = 0.0 - _walk(-y.flip(-1), skipped.flip(-1), offset, slopes, gate, activation).flip(-1)

    f = torch.where(skipped, -math.inf, f)
    # A product, so that a spoiled row's gradient is NaN as well.
    f = torch.where(spoiled, y * torch.where(spoiled, math.nan, torch.zeros_like(y)), f)
    out = torch.full_like(f, math.nan).scatter(-1, bounded, f)
    return out.movedim(-1, dim).contiguous()


def _walk(
    y: Tensor,
    skipped: Tensor,
    offset: Tensor,
    slopes: Tensor,
    gate: checks.Gate,
    activation: str | None,
) -> Tensor:
    """Falls from `offset` along descending `y`, by each gated gap times its slope."""
    largest = torch.finfo(y.dtype).max
    live = ~(skipped[..., :-1] | skipped[..., 1:])
    y = torch.where(skipped, 0.0, y)
    # The row is sorted, so "abs" is the gap itself, with slope 1 at zero.
    gated = torch.where(live, y[..., :-1] - y[..., 1:], 0.0).clamp(max=largest)
    if gate != "abs":
        gated = gate(gated) if callable(gate) else gated * gated
        gated = torch.where(live, gated, 0.0).clamp(max=largest)
    slopes = functional.softplus(slopes, threshold=40) if activation else functional.relu(slopes)
    offset = offset.clamp(-largest, largest)

    def heights(start: Tensor, drops: Tensor) -> Tensor:
        return torch.cat([start, -drops], -1).to(widest_type(y)).cumsum(-1).to(y.dtype)

    value = heights(offset.detach(), gated.detach() * slopes.detach())
    if torch.onnx.is_in_onnx_export():
        return value  # the exporter has no bit cast for the repair, and no use for a gradient
    value = repair(value, functional.pad(live & (y[..., :-1] != y[..., 1:]), (1, 0), value=True))

    # The gradient ignores the repair. It comes from a sum that is zero, even where the result
    # overflows, and has all the formula's derivatives.
    return value + heights(offset - offset.detach(), product_change(gated, slopes))
