"""What a module does on either side of its network. csrc/core/module.h is the same in C++."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference import head
from order_calib.reference.network import later_layers
from order_calib.reference.rows import cumsum_unsort, sort
from order_calib.reference.weak_order import MARGIN, MASK_DEPTH, MASK_LEVEL, just_under
from order_calib.runtime import checks
from order_calib.runtime.precision import without_autocast

# Where softplus is 1.
UNIT_SLOPE = math.log(math.e - 1)


def centred_softplus(m: Tensor) -> Tensor:
    return functional.softplus(m + UNIT_SLOPE, threshold=40)


def without_masks(logits: Tensor) -> Tensor:
    """What a network sees of a row: bounded, with the lowest other logit in place of each mask."""
    live = logits > MASK_LEVEL
    bounded = torch.where(logits > -MASK_LEVEL, -MASK_LEVEL, logits)
    lowest = torch.where(live, bounded, -MASK_LEVEL).amin(-1, keepdim=True)
    return torch.where(live, bounded, lowest)


def restore_masks(out: Tensor, x: Tensor) -> Tensor:
    """Makes the finite masks of `x`, which are -inf in `out`, finite again, with probability 0.

    People choose a finite mask so that `0 * mask` is not NaN.
    """
    lowest = out.detach().nan_to_num(neginf=torch.finfo(out.dtype).max).amin(-1, keepdim=True)
    return torch.maximum(out, torch.minimum(x.detach(), just_under(lowest) - MASK_DEPTH))


def features(x: Tensor, ranks: int) -> tuple[Tensor, ...]:
    """The twin of `ops.features.features`. Its order is that of `sort`."""
    if not ranks:
        return (without_masks(x.to(checks.result_type(x))),)
    if ranks == x.shape[-1]:
        values, indices = sort(x)
    else:
        indices = head.top(x, ranks)
        values = x.gather(-1, indices).to(checks.result_type(x))
    return without_masks(values), indices


def map_rows(
    x: Tensor, m: Tensor, indices: Tensor | None, softplus: bool, zero_top: bool
) -> Tensor:
    """The twin of `ops.map_rows.map_rows`."""
    x = x.to(m.dtype)
    values, indices = sort(x) if indices is None else (x.gather(-1, indices), indices)
    top = values[..., :1]
    slopes = m[..., :-1]
    offset = torch.full_like(top, -MARGIN) if zero_top else top
    m = torch.cat([centred_softplus(slopes) if softplus else slopes, offset], -1)
    out = cumsum_unsort(functional.threshold(values, MASK_LEVEL, -math.inf), indices, m)
    if zero_top:
        out = torch.where((x == top) & (out == offset), out - out.detach(), out)
    return restore_masks(out, x)


def map_network(
    x: Tensor, parameters: Sequence[Tensor], sees_sorted: bool, zero_top: bool
) -> Tensor:
    """The twin of `ops.map_network.map_network`, with classes last."""
    weight, bias, *rest = parameters
    seen, *indices = features(x, x.shape[-1] if sees_sorted else 0)
    with without_autocast(x):
        m = later_layers(functional.linear(seen, weight, bias), rest)
    return map_rows(x, m, indices[0] if sees_sorted else None, True, zero_top)


def mean_slopes(seen: Tensor, weights: Tensor, members: int, hidden: Sequence[int]) -> Tensor:
    """The mean of several ReLU networks' slopes, from one batch of products for each layer.

    `weights` holds each member's weights and biases in turn.
    """
    width = seen.shape[-1]
    rest = weights.view(members, -1)
    values = seen.reshape(-1, width).expand(members, -1, -1)
    for layer, (before, after) in enumerate(itertools.pairwise([width, *hidden, width])):
        weight, bias, rest = rest.tensor_split([after * before, after * before + after], 1)
        weight = weight.unflatten(1, (after, before))
        with without_autocast(seen):
            values = torch.baddbmm(bias[:, None], values.relu() if layer else values, weight.mT)
    return centred_softplus(values).mean(0).view(seen.shape)


def map_head(x: Tensor, m: Tensor, indices: Tensor, softplus: bool, zero_top: bool) -> Tensor:
    """The twin of `ops.map_head.map_head`."""
    values = x.gather(-1, indices).to(m.dtype)
    in_place = torch.arange(m.shape[-1], device=x.device).expand_as(indices)
    heights = map_rows(values, m, in_place, softplus, zero_top)
    slope = centred_softplus(m[..., -1:]) if softplus else m[..., -1:]
    return head.tail(x, indices, heights, slope, values[..., -1:])
