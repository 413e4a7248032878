"""Hands the layers of a small network to the kernels, by pointer."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from order_calib.runtime.op import Draw, Tensors

# The most hidden layers that any kernel takes. Each has a weight and a bias, as the last layer has.
MAX_HIDDEN_LAYERS = 3
_TENSORS = 2 * (MAX_HIDDEN_LAYERS + 1)
SCHEMA = ", ".join(f"Tensor? layer_{i}" for i in range(_TENSORS))


def may_fuse(hidden: Sequence[int]) -> bool:
    return 0 < len(hidden) <= MAX_HIDDEN_LAYERS


def padded(layers: Tensors) -> Tensors:
    """The weights and biases as the inputs of `SCHEMA`."""
    return [*layers, *[None] * (_TENSORS - len(layers))]


def dense(layers: Tensors) -> list[Tensor]:
    """Those that are there, as a kernel reads them."""
    return [t.contiguous() for t in layers if t is not None]


def sample(draw: Draw, *widths: int) -> Tensors:
    """Layers between these widths, whose results are about as large as their inputs."""
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [draw(after, before) / before**0.5, draw(after)]
    return padded(layers)
