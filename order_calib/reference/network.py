"""The network that the integration kernels evaluate. csrc/core/integrand.h is the same in C++."""

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.precision import without_autocast
from order_calib.reference.quadrature import Function

MAX_HIDDEN_WIDTH = {"relu": 128, "tanh": 64}


def positive(z: Tensor) -> Tensor:
    """`elu(z) + 1`, which written so would round to zero."""
    return z.clamp(max=0).exp() + z.relu()


def unpack(parameters: Tensor, tanh: bool, first_width: int, second_width: int) -> Function:
    """The network of these flat parameters, as a function of `t` and an addition to its first bias.

    `second_width` is 0 if there is one hidden layer.
    """
    widths = [first_width, second_width, 1] if second_width else [first_width, 1]

    def network(t: Tensor, shift: Tensor | None = None) -> Tensor:
        values, start = t.unsqueeze(-1), 0
        for layer, width in enumerate(widths):
            if layer:
                values = values.tanh() if tanh else values.relu()
            middle = start + width * values.shape[-1]
            weight = parameters[start:middle].view(width, -1)
            with without_autocast(t):
                values = functional.linear(values, weight, parameters[middle : middle + width])
            if layer == 0 and shift is not None:
                values = values + shift
            start = middle + width
        return positive(torch.squeeze(values, -1))

    return network
