"""The network that the integration kernels evaluate. csrc/core/integrand.h is the same in C++."""

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference.quadrature import Function
from order_calib.runtime.precision import without_autocast

# What follows the parameters in a call of a kernel. A layer that is not there has width 0.
OPTIONS = "tanh", "first_width", "second_width", "third_width"
OPTION_SCHEMA = "bool tanh, int first_width, int second_width, int third_width"


def fits_kernels(hidden: tuple[int, ...], activation: str, x: Tensor) -> bool:
    layers, width = (3 if x.is_cpu else 2, 128) if activation == "relu" else (2, 64)
    return 1 <= len(hidden) <= layers and max(hidden) <= width


def positive(z: Tensor) -> Tensor:
    """`elu(z) + 1`, which written so would round to zero."""
    return z.clamp(max=0).exp() + z.relu()


def unpack(parameters: Tensor, tanh: bool, *hidden: int) -> Function:
    """The network of these flat parameters, as a function of `t` and a shift of its first bias."""
    widths = [width for width in (*hidden, 1) if width]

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
