"""The small networks inside the modules."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib import checks, torch_private
from order_calib.precision import may_autocast, without_autocast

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
        checks.check_same_device("the module", self.weight, "its input", input)
        with without_autocast(input):
            return functional.linear(input, self.weight.to(input.dtype), self.bias.to(input.dtype))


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


def run_mlp(net: nn.Module, x: Tensor) -> Tensor:
    """`net(x)`, with less Python and with ReLU in place, wherever nothing is watching."""
    is_bare = torch_private.is_bare
    if (
        torch.compiler.is_compiling()
        or x.ndim != 2  # for other shapes a layer returns a view, which is slow to change
        or may_autocast(x)
        or torch_private.dispatch_modes()
        or torch_private.has_global_hooks()
        or not (isinstance(net, nn.Sequential) and is_bare(net, nn.Sequential))
    ):
        return net(x)
    kind, is_ours = (x.dtype, x.device), False
    for layer in net:
        if is_ours and is_bare(layer, nn.ReLU):
            x, is_ours = x.relu_(), False
            continue
        weight, bias = torch_private.weight_and_bias(layer)
        if (
            weight is not None
            and bias is not None
            and is_bare(layer, Dense)
            and (weight.dtype, weight.device) == kind == (bias.dtype, bias.device)
        ):
            x, is_ours = functional.linear(x, weight, bias), True
        else:
            x, is_ours = layer(x), False
            kind = x.dtype, x.device
    return x
