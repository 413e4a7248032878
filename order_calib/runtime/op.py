"""What an op tells the dispatcher: its kernels, their limits, its reference and its samples."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from order_calib.runtime.backends import Backend

# An entry that an op's schema declares as "Tensor?" may be None.
Tensors = Sequence[Any]
Gradients = Sequence[Tensor | None]
Options = Sequence[Any]
# For each input, whether it needs a gradient.
Wanted = Sequence[bool]
# What fills an op's results. None only asks for their shapes, as a compiler does.
Runner = Backend | None
# Gives normal values of a shape, with some ties, on the device and in the type under test.
Draw = Callable[..., Tensor]
Samples = Iterator[tuple[Tensors, Options]]


def fresh(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor for a kernel to fill."""
    if dtype in (None, like.dtype) and like.is_contiguous():
        return torch.empty_like(like)  # keywords would cost half as much again
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def fresh_gradients(inputs: Tensors, wanted: Wanted) -> list[Any]:
    return [fresh(t) if wanted[place] else None for place, t in enumerate(inputs)]


def in_type(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Dense and in that type. Asking first saves a microsecond."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def spread(found: Tensors, wanted: Wanted) -> Gradients:
    """One entry for each input, from the gradients of those that are wanted."""
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


class Op(abc.ABC):
    """Maps checked tensors and plain options to tensors.

    Its first result is differentiable, and the rest are indices or are saved for `backward`. Both
    passes allocate their results. A backend never gets an op whose first input is empty.
    """

    name: ClassVar[str]
    # The arguments of torch.ops.order_calib.<name>, in a schema's words. The first is never None.
    input_schema: ClassVar[str]
    option_schema: ClassVar[str] = ""
    # How many results the caller sees.
    results: ClassVar[int] = 1

    # `dispatch.register` sets these: the op as an autograd Function, and under torch.ops.
    apply: Callable[..., Tensors]
    registered: Callable[..., Tensors]
    registered_backward: Callable[..., Tensors]

    def supports(self, inputs: Tensors, options: Options) -> bool:
        """Whether the backend of these inputs has a kernel for them. If not, the reference runs."""
        return True

    def supports_backward(self, saved: Tensors, options: Options, wanted: Wanted) -> bool:
        return True

    @abc.abstractmethod
    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        """Without `training`, results that only `backward` reads may be left out."""

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return (*inputs, *outputs[1:])

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        """One gradient for each input. Those that are not wanted may be None."""
        raise NotImplementedError(f"{self.name} has no gradient.")

    @abc.abstractmethod
    def reference(self, inputs: Tensors, options: Options) -> Tensors: ...

    def reference_backward(
        self, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        """A backward pass that can itself be differentiated or batched."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input computed from another is not followed back to it.
            inputs: Tensors = [t if t is None else t.view_as(t) for t in saved[: len(wanted)]]
            out = self.reference(inputs, options)[0]
        sources = [t for t, want in zip(inputs, wanted, strict=True) if want]
        found = torch.autograd.grad(
            out, sources, grad, create_graph=create_graph, materialize_grads=True
        )
        return spread(found, wanted)

    @abc.abstractmethod
    def samples(self, draw: Draw) -> Samples:
        """Inputs and options that reach each of its kernels, for `order-calib check`."""
