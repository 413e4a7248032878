"""The small networks inside the modules."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from order_calib.runtime import checks, torch_private
from order_calib.runtime.precision import may_autocast, without_autocast

Hidden = int | Sequence[int]

MAX_LAYERS = 16
MAX_WIDTH = 2**16


def hidden_widths(hidden: Hidden) -> tuple[int, ...]:
    """Checks the widths of hidden layers. A single number is one layer."""
    widths = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
    checks.check_count("The number of hidden layers", len(widths), 0, MAX_LAYERS)
    for width in widths:
        checks.check_count("A hidden width", width, 1, MAX_WIDTH)
    return tuple(map(operator.index, widths))


class Dense(nn.Linear):
    """A linear layer that computes in the type of its input, whatever its own type or autocast."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        bias: Tensor | None = self.bias
        dtype = input.dtype
        checks.check_same_device("the module", weight, "its input", input)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if weight.dtype == dtype and not may_autocast(input):
            return functional.linear(input, weight, bias)
        with without_autocast(input):
            return functional.linear(input, weight.to(dtype), bias)


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: type[nn.Module] = nn.ReLU,
    *,
    zero: bool = False,
) -> nn.Sequential:
    """A perceptron. With `zero`, its last layer starts at zero, and so does its result."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *hidden]):
        layers += [Dense(before, after), activation()]
    last = Dense([inputs, *hidden][-1], outputs)
    if zero:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


def bare_layers(
    net: nn.Module, widths: Sequence[int], x: Tensor, activation: type[nn.Module] = nn.ReLU
) -> list[Tensor] | None:
    """Each weight and bias, if calling `net` is just what an `mlp` of these widths does.

    Every fused route asks this. The results have the type that `x` is computed in.
    """
    parts = [net, *torch_private.children(net)]
    kinds: list[Any] = [nn.Sequential, *[Dense, activation] * (len(widths) - 2), Dense]
    if not torch_private.are_untouched(parts, kinds):
        return None
    found: list[Tensor] = []
    for place, layer in enumerate(parts[1::2]):
        weight, bias = torch_private.weight_and_bias(layer)
        outputs = widths[place + 1]
        if bias is None or (weight.shape, bias.shape) != ((outputs, widths[place]), (outputs,)):
            return None
        found += weight, bias
    device = x.device
    dtype = checks.result_type(x)
    for t in found:
        if type(t) not in torch_private.PLAIN_TENSORS or t.device != device:
            return None
    return [t if t.dtype is dtype else t.to(dtype) for t in found]
