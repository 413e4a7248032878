"""What the methods share that train modules of `oc.nn`."""

from collections.abc import Callable

import torch
from torch import nn

from order_calib.fitting.problem import Problem
from order_calib.maps.built import Module
from order_calib.nn.layers import hidden_widths

# The paper's hidden widths, for up to so many classes and for more.
_FEW_CLASSES = 100
_WIDTHS_FOR_FEW = (1, 2, 10, 20, 50, 100, 150)
_WIDTHS_FOR_MANY = (2, 10, 20, 50, 100, 150, 500)


def architectures(problem: Problem) -> list[tuple[int, ...]]:
    """Those that the caller asked for, if any."""
    if problem.options.hidden is not None:
        return [hidden_widths(problem.options.hidden)]
    widths = _WIDTHS_FOR_FEW if problem.num_classes <= _FEW_CLASSES else _WIDTHS_FOR_MANY
    depths = (1, 2, 3) if problem.options.protocol else ()
    return [(width,) * depth for depth in depths for width in widths]


def drawn(make: Callable[[], Module], generator: torch.Generator) -> Module:
    """A new module in float32, whose perceptrons start at zero.

    Its weights are drawn as PyTorch would draw them, but not from the generator that all threads
    share.
    """
    with torch.device("meta"):
        module = make()
    module.float().to_empty(device="cpu").requires_grad_(False)
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            part.weight.normal_(generator=generator)
        if isinstance(part, nn.Sequential):
            layers = [layer for layer in part if isinstance(layer, nn.Linear)]
            for layer in layers:
                bound = 0 if layer is layers[-1] else layer.in_features**-0.5
                for parameter in layer.parameters():
                    parameter.uniform_(-bound, bound, generator=generator)
    return module.requires_grad_()
