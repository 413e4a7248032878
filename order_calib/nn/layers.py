"""The small networks inside the modules."""

import itertools
import operator
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from order_calib import checks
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
        weight, bias, dtype = self.weight, self.bias, input.dtype
        if (
            weight.device == input.device
            and weight.dtype == bias.dtype == dtype
            and not may_autocast(input)
        ):
            return functional.linear(input, weight, bias)
        checks.check_same_device("the module", weight, "its input", input)
        with without_autocast(input):
            return functional.linear(input, weight.to(dtype), bias.to(dtype))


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
