"""The small networks that the kernels evaluate. csrc/core/integrand.h is the same in C++."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference.quadrature import Function
from order_calib.runtime.precision import without_autocast


def positive(z: Tensor) -> Tensor:
    """`elu(z) + 1`, which written so would round to zero."""
    # From torch 2.14 on, `clamp` has no gradient at its bound, which is where a `Diagonal` starts.
    return torch.where(z > 0, 0.0, z).exp() + z.relu()


def later_layers(values: Tensor, layers: Sequence[Tensor], tanh: bool = False) -> Tensor:
    """An activation before each of these layers, which come as a weight and then its bias."""
    with without_autocast(values):
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            values = functional.linear(values.tanh() if tanh else values.relu(), weight, bias)
    return values


def shift_of(context: Tensor | None, first_weight: Tensor) -> Tensor | None:
    """What a context adds to an integrand's first layer, whose first column is for `t`."""
    if context is None:
        return None
    with without_autocast(context):
        return functional.linear(context, first_weight[:, 1:])


def integrand(layers: Sequence[Tensor | None], tanh: bool) -> Function:
    """The positive network of the layers that are there, as a function of `t` and of a shift."""
    return functools.partial(_evaluate, [t for t in layers if t is not None], tanh)


def _evaluate(layers: list[Tensor], tanh: bool, t: Tensor, shift: Tensor | None = None) -> Tensor:
    weight, bias, *rest = layers
    first = t.unsqueeze(-1) * weight[:, 0] + bias
    if shift is not None:
        first = first + shift
    return positive(later_layers(first, rest, tanh).squeeze(-1))
