"""Decides, for every op and call, between the kernels, the registered op and the reference."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from order_calib import backends
from order_calib.backends import Backend

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]
Options = Sequence[int]


def fresh(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor for a kernel to fill."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


class Op(abc.ABC):
    """What the dispatcher needs to know of an op.

    An op maps checked tensors and integer options to tensors. Its first result is differentiable
    and the rest are indices. `forward` and `backward` allocate their results, and fill them unless
    `backend` is None, which is how a compiler asks for shapes.
    """

    name: ClassVar[str]
    # Results that the caller sees. Any more are only saved for `backward`.
    results: ClassVar[int] = 1

    @abc.abstractmethod
    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        """Without `training`, results that only `backward` reads may be left out."""

    @abc.abstractmethod
    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        """One gradient for each input. Those that are not wanted may be None."""

    @abc.abstractmethod
    def reference(self, inputs: Tensors, options: Options) -> Tensors: ...

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return (*inputs, *outputs[1:])

    def reference_backward(
        self, grad: Tensor, saved: Tensors, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        """A backward pass that can itself be differentiated or batched."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input computed from another is not followed back to it.
            inputs = [t.view_as(t) for t in saved[: len(wanted)]]
            out = self.reference(inputs, options)[0]
        sources = [t for t, want in zip(inputs, wanted, strict=True) if want]
        found = torch.autograd.grad(
            out, sources, grad, create_graph=create_graph, materialize_grads=True
        )
        return _spread(found, wanted)

    def __init__(self) -> None:
        self.apply = _make_function(self)
        self.registered, self.registered_backward = _register(self)


# The three routes. An enum's members are several times slower to read.
_KERNELS, _REGISTERED, _REFERENCE = range(3)
_PLAIN = (Tensor, torch.nn.Parameter)


def dispatch(op: Op, inputs: Tensors, options: Options) -> Tensors:
    """Runs `op` in the fastest way that is right for these tensors and this context."""
    route = _route(inputs)
    if route == _REFERENCE:
        return op.reference(inputs, options)
    if route == _REGISTERED:
        return op.registered(list(inputs), list(options))
    if torch.is_grad_enabled():
        for t in inputs:
            if t.requires_grad:
                return op.apply(options, *inputs)
    return op.forward(backends.select(inputs[0].device), inputs, options, False)


def _route(tensors: Tensors) -> int:
    # These come first: a registered op would give them a zero derivative, or a program that cannot
    # run without this package.
    if (
        _is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    ):
        return _REFERENCE
    if not _has_kernels(tensors[0].device):
        return _REFERENCE
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return _REGISTERED
    for t in tensors:
        if type(t) not in _PLAIN or t.is_meta:
            return _REGISTERED
        # These hold no values, or not the ones in memory: batched gradients, for one.
        if not torch._C._has_storage(t) or t.is_neg() or t._is_zerotensor():
            return _REFERENCE
    return _KERNELS


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    # Asked outside the trace, because torch 2.11's compiler answers yes under torch.compile too.
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return backends.select(device) is not backends.REFERENCE or device == _META


_META = torch.device("meta")


def _spread(found: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def _backward(op: Op, ctx: Any, grad: Tensor | None, wanted: Sequence[bool]) -> Gradients:
    if grad is None:
        return [None] * len(wanted)
    saved = ctx.saved_tensors
    route = _REFERENCE if torch.is_grad_enabled() else _route((grad, *saved))
    if route == _REFERENCE:
        return op.reference_backward(grad, saved, ctx.options, wanted)
    if route == _REGISTERED:
        found = op.registered_backward(grad, list(saved), list(ctx.options), list(wanted))
        return _spread(found, wanted)
    return op.backward(backends.select(grad.device), grad, saved, ctx.options, wanted)


def _remember(op: Op, ctx: Any, inputs: Tensors, options: Options, outputs: Tensors) -> None:
    ctx.options = options
    ctx.save_for_backward(*op.save(inputs, outputs))
    ctx.set_materialize_grads(False)


def _make_function(op: Op) -> Any:
    # forward takes ctx: a separate setup_context would triple the cost of a small call.
    def forward(ctx: Any, options: Options, *inputs: Tensor) -> Tensors:
        outputs = op.forward(backends.select(inputs[0].device), inputs, options, True)
        _remember(op, ctx, inputs, options, outputs)
        return tuple(outputs[: op.results])

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        return (None, *_backward(op, ctx, grad, ctx.needs_input_grad[1:]))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(type(op).__name__, (torch.autograd.Function,), methods)
    # Function.apply only adds the checks for torch.func that _route has made already.
    return super(torch.autograd.Function, function).apply


def _register(op: Op) -> tuple[Any, Any]:
    """Defines torch.ops.order_calib.<name> and <name>_backward."""

    def run_forward(backend: Backend | None, inputs: Tensors, options: Options) -> list[Tensor]:
        return list(op.forward(backend, inputs, options, True))

    def run_backward(backend: Backend | None, *args: Any) -> list[Tensor]:
        grads, wanted = op.backward(backend, *args), args[-1]
        return [grad for grad, want in zip(grads, wanted, strict=True) if want and grad is not None]

    forward = torch.library.custom_op(
        f"order_calib::{op.name}",
        lambda inputs, options: run_forward(backends.select(inputs[0].device), inputs, options),
        mutates_args=(),
        schema="(Tensor[] inputs, int[] options) -> Tensor[]",
    )
    backward = torch.library.custom_op(
        f"order_calib::{op.name}_backward",
        lambda grad, *args: run_backward(backends.select(grad.device), grad, *args),
        mutates_args=(),
        schema="(Tensor grad, Tensor[] saved, int[] options, bool[] wanted) -> Tensor[]",
    )
    forward.register_fake(lambda *args: run_forward(None, *args))
    backward.register_fake(lambda *args: run_backward(None, *args))

    def setup_context(ctx: Any, inputs: tuple[Tensors, Options], output: Tensors) -> None:
        _remember(op, ctx, *inputs, output)

    def differentiate(ctx: Any, grads: Gradients) -> tuple[Gradients, None]:
        return list(_backward(op, ctx, grads[0], ctx.needs_input_grad[0])), None

    forward.register_autograd(differentiate, setup_context=setup_context)
    packets = torch.ops.order_calib
    return getattr(packets, op.name).default, getattr(packets, f"{op.name}_backward").default
