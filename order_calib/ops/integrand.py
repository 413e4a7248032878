"""What the ops of an integrand share. See NetworkArgs in csrc/core/integrand.h.

Their inputs end with its layers, and their options with `OPTION_SCHEMA`. A context reaches the
kernels as a shift of the first layer's bias, from a product that PyTorch takes.
"""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.ops import layers
from order_calib.reference.network import shift_of
from order_calib.runtime.backends import ask
from order_calib.runtime.op import (
    Draw,
    Gradients,
    Options,
    Runner,
    Tensors,
    Wanted,
    fresh,
    fresh_gradients,
)

OPTION_SCHEMA = "int[] hidden, bool tanh"
# One network for each design of the kernels.
_SAMPLE_HIDDEN = [(10, 10), (8,), (64, 20), (50, 50), (100, 100), (30, 30, 30)]


class Network(NamedTuple):
    layers: Tensors
    hidden: list[int]
    tanh: bool


class Fusable(torch.nn.Module, abc.ABC):
    """An integrand that may be able to run in the kernels."""

    @abc.abstractmethod
    def bare_network(self, like: Tensor, context: Tensor | None) -> Network | None:
        """This network in the type of `like`, or None if it has to be called."""


def bare_network(integrand: Any, like: Tensor, context: Tensor | None) -> Network | None:
    return integrand.bare_network(like, context) if isinstance(integrand, Fusable) else None


def has_kernel(x: Tensor, options: Options, question: str = "takes_network") -> bool:
    *_, hidden, tanh = options
    return layers.may_fuse(hidden) and bool(
        ask(x.device, question, hidden=tuple(hidden), tanh=tanh)
    )


def find_shift(context: Tensor | None, network: Tensors) -> Tensor:
    """As a result that an op can save. With no context it is empty."""
    first_weight = network[0]
    shift = shift_of(context, first_weight)
    return first_weight.new_empty(0) if shift is None else shift


def launch(
    backend: Runner,
    kernel: str,
    network: Tensors,
    options: Options,
    shift: Tensor | None,
    **fields: Any,
) -> None:
    if backend is None:
        return
    *_, hidden, tanh = options
    features = network[0].shape[1] - 1
    backend.launch(
        kernel,
        network[0].device,
        hidden=hidden,
        tanh=tanh,
        context_features=features,
        layers=layers.dense(network),
        shift=shift.contiguous() if features and shift is not None else None,
        **fields,
    )


class NetworkGradients:
    """The gradients for a context and for the layers, around a kernel's backward pass."""

    def __init__(
        self, context: Tensor | None, network: Tensors, wanted: Wanted, shape: Sequence[int]
    ) -> None:
        """`wanted` ends with the entries of those two. `shape` is that of the elements."""
        self.context, self.first_weight = context, network[0]
        self.wants_context, *wants_layers = wanted[-1 - len(network) :]
        self.for_layers = fresh_gradients(network, wants_layers)
        self.for_shift = None
        if context is not None and (self.wants_context or wants_layers[0]):
            self.for_shift = context.new_empty((*shape, self.first_weight.shape[0]))
        self.fields = {
            "grad_layers": self.for_layers,
            "sums_parameters": any(wants_layers),
            "grad_shift": self.for_shift,
        }

    def finish(self) -> Gradients:
        """Takes the shift's gradient on to the context, and to the first weight's other columns."""
        context, for_context = self.context, None
        if context is not None and self.for_shift is not None:
            by_row = summed_to(self.for_shift, context).reshape(-1, self.first_weight.shape[0])
            # Autocast leaves a product with `out` alone.
            if self.wants_context:
                for_context = fresh(context)
                torch.mm(
                    by_row, self.first_weight[:, 1:], out=for_context.view(-1, context.shape[-1])
                )
            if self.for_layers[0] is not None:
                torch.mm(
                    by_row.T, context.reshape(-1, context.shape[-1]), out=self.for_layers[0][:, 1:]
                )
        return for_context, *self.for_layers


def summed_to(grad: Tensor, like: Tensor) -> Tensor:
    """Undoes the broadcast of `like` on all but the last axis."""
    shape = (*like.shape[:-1], grad.shape[-1])
    return grad if grad.shape == shape else grad.sum_to_size(shape)


def sample_networks(draw: Draw, context_features: int) -> Iterator[Network]:
    for hidden, tanh in itertools.product(_SAMPLE_HIDDEN, (False, True)):
        yield Network(layers.sample(draw, 1 + context_features, *hidden, 1), list(hidden), tanh)
