"""The network that the integration kernels evaluate. csrc/core/integrand.h is the same in C++."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

MAX_HIDDEN_WIDTH = 64


def positive(z: Tensor) -> Tensor:
    """`elu(z) + 1`, which written so would round to zero."""
    return z.clamp(max=0).exp() + z.relu()


def evaluate(
    parameters: Tensor, widths: Sequence[int], tanh: bool, t: Tensor, shift: Tensor | None = None
) -> Tensor:
    """The network at `t`, from its flat parameters and an addition to its first bias."""
    values, start = t.unsqueeze(-1), 0
    for layer, width in enumerate([*widths, 1]):
        if layer:
            values = values.tanh() if tanh else values.relu()
        middle = start + width * values.shape[-1]
        weight, bias = parameters[start:middle].view(width, -1), parameters[middle : middle + width]
        values, start = functional.linear(values, weight, bias), middle + width
        if layer == 0 and shift is not None:
            values = values + shift
    return positive(torch.squeeze(values, -1))
