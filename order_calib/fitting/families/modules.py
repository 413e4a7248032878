"""What the families share that train modules of `oc.nn`."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from order_calib.fitting.family import Problem
from order_calib.maps.built import Module
from order_calib.nn.layers import hidden_widths


def paper_architectures(num_classes: int) -> list[tuple[int, ...]]:
    widths = (1, 2, 10, 20, 50, 100, 150) if num_classes <= 100 else (2, 10, 20, 50, 100, 150, 500)
    return [(width,) * depth for depth in (1, 2, 3) for width in widths]


def architectures(problem: Problem) -> Sequence[tuple[int, ...]]:
    """Those that the caller asked for, if any."""
    if problem.settings.hidden is not None:
        return [hidden_widths(problem.settings.hidden)]
    return paper_architectures(problem.num_classes) if problem.settings.protocol else []


def drawn(make: Callable[[], Module], generator: torch.Generator) -> Module:
    """A new module in float32, whose perceptrons start at zero.

    Its weights are drawn as PyTorch would draw them, but not from the generator that all threads
    share. Its buffers are left for the caller to fill.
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
