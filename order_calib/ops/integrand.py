"""What the ops of an integrand share. See NetworkArgs in csrc/core/integrand.h.

Their inputs end with its layers, and their options with `OPTION_SCHEMA`. A context reaches the
kernels as a shift of the first layer's bias, from a product that PyTorch takes.
"""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from order_calib.ops import layers
from order_calib.reference.network import shift_of
from order_calib.runtime.backends import ask
from order_calib.runtime.dispatch import dispatch_if_supported
from order_calib.runtime.op import (
    Draw,
    Gradients,
    Op,
    Options,
    Runner,
    Tensors,
    Wanted,
    fresh,
    fresh_gradients,
)

OPTION_SCHEMA = "int[] hidden, bool tanh"
# One network for each design of the kernels.
_SAMPLE_HIDDEN = [(10, 10), (8,), (64,), (64, 20), (50, 50), (100, 100), (30, 30, 30)]


class Fusable(torch.nn.Module, abc.ABC):
    """An integrand that may be able to run in the kernels."""

    hidden: tuple[int, ...]
    activation: str

    @abc.abstractmethod
    def bare_layers(self, like: Tensor, context: Tensor | None) -> Tensors | None:
        """Its weights and biases in the type of `like`, or None if it has to be called."""


def dispatch_fused(
    op: Op, integrand: Any, context: Tensor | None, inputs: Tensors, options: Options
) -> Tensors:
    """Runs `op` with the integrand's layers and options after its own, or else gives no results."""
    network = isinstance(integrand, Fusable) and integrand.bare_layers(inputs[0], context)
    if not network:
        return ()
    options = *options, list(integrand.hidden), integrand.activation == "tanh"
    return dispatch_if_supported(op, (*inputs, *layers.padded(network)), options)


def has_kernel(x: Tensor, options: Options, question: str = "takes_network") -> bool:
    *_, hidden, tanh = options
    return layers.may_fuse(hidden) and bool(
        ask(x.device, question, hidden=tuple(hidden), tanh=tanh, in_double=x.dtype == torch.float64)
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


def launch_backward(
    launch: Callable[..., None],
    grad: Tensor,
    context: Tensor | None,
    network: Tensors,
    wanted: Wanted,
    shape: Sequence[int],
) -> Gradients:
    """Runs a backward pass, and returns the gradients for the context and for the layers.

    `wanted` ends with their entries. `shape` is that of the elements.
    """
    wants_context, *wants_layers = wanted[-1 - len(network) :]
    for_layers = fresh_gradients(network, wants_layers)
    for_context = for_shift = None
    first_weight = network[0]
    for_first_weight = for_layers[0]
    if context is not None and (wants_context or wants_layers[0]):
        for_shift = context.new_empty((*shape, len(first_weight)))
    launch(
        grad=grad.contiguous(),
        grad_layers=for_layers,
        sums_parameters=any(wants_layers),
        grad_shift=for_shift,
    )
    if context is not None and for_shift is not None:
        by_row = summed_to(for_shift, context).reshape(-1, len(first_weight))
        contexts = context.reshape(-1, context.shape[-1])
        # Autocast leaves a product with `out` alone.
        if wants_context:
            for_context = torch.mm(by_row, first_weight[:, 1:], out=fresh(contexts)).view(
                context.shape
            )
        if for_first_weight is not None:
            torch.mm(by_row.T, contexts, out=for_first_weight[:, 1:])
    return for_context, *for_layers


def summed_to(grad: Tensor, like: Tensor) -> Tensor:
    """Undoes the broadcast of `like` on all but the last axis."""
    shape = (*like.shape[:-1], grad.shape[-1])
    return grad if grad.shape == shape else grad.sum_to_size(shape)


def sample_networks(draw: Draw, context_features: int) -> Iterator[tuple[Tensors, list[int], bool]]:
    for hidden, tanh in itertools.product(_SAMPLE_HIDDEN, (False, True)):
        yield layers.sample(draw, 1 + context_features, *hidden, 1), list(hidden), tanh
