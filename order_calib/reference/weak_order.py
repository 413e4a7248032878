"""What the modules share to keep masks and the top of a row apart, as in csrc/core/weak_order.h."""

import torch
from torch import Tensor

MASK_LEVEL = -65504.0
MASK_DEPTH = 1024
MARGIN = 2.0**-20


def just_under(v: Tensor) -> Tensor:
    """Far enough under `v` that softmax tells the two apart."""
    return v - MARGIN * v.abs().clamp(min=1)


def mask_ceiling(lowest_result: Tensor, highest_result: Tensor) -> Tensor:
    """The highest result that a mask may have: under every other one, with probability 0."""
    return torch.minimum(lowest_result, highest_result - MASK_DEPTH)


def with_gradient_of(smooth: Tensor, value: Tensor) -> Tensor:
    """`value`, with the derivatives of the finite `smooth`: gradients ignore the clamps."""
    return value.detach() + (smooth - smooth.detach())


def with_finite_gradient_of(smooth: Tensor, value: Tensor) -> Tensor:
    """The same where `smooth` is finite, and with no derivatives elsewhere."""
    return with_gradient_of(torch.where(smooth.isfinite(), smooth, 0.0), value)


def product_change(a: Tensor, b: Tensor) -> Tensor:
    """Zero, even where `a * b` overflows, with all the derivatives of that product."""
    return (a - a.detach()) * b + a.detach() * (b - b.detach())
