"""Decides, for every op and call, between the kernels, the registered op and the reference."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from order_calib.runtime import backends, torch_private, torchscript
from order_calib.runtime.backends import Backend

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]
Options = Sequence[Any]


def fresh(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor for a kernel to fill."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


class Op(abc.ABC):
    """What the dispatcher needs to know of an op.

    An op maps checked tensors and plain options to tensors. Its first result is differentiable
    and the rest are indices. `forward` and `backward` allocate their results, and fill them unless
    `backend` is None, which is how a compiler asks for shapes.
    """

    name: ClassVar[str]
    # The arguments of torch.ops.order_calib.<name>, in a schema's words. An input that is declared
    # as "Tensor?" may be None, but for the first.
    input_schema: ClassVar[str]
    option_schema: ClassVar[str] = ""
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
            inputs = [t if t is None else t.view_as(t) for t in saved[: len(wanted)]]
            out = self.reference(inputs, options)[0]
        sources = [t for t, want in zip(inputs, wanted, strict=True) if want]
        found = torch.autograd.grad(
            out, sources, grad, create_graph=create_graph, materialize_grads=True
        )
        return _spread(found, wanted)

    def __init__(self) -> None:
        self.apply = _make_function(self)
        self.registered, self.registered_backward = _register(self)


class ServingOp(Op):
    """An op with no registered backward pass. By default its gradients are its reference's."""

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        return self.reference_backward(grad, saved, options, wanted)


class PassingOp(Op):
    """An op of one input that also hands that input on, to a later op.

    Its backward pass then adds to the gradient that the later op made, in place. That saves a pass
    over the rows, and two if its own gradient is nearly all zeros.
    """

    @abc.abstractmethod
    def add_gradient(
        self, backend: Backend | None, total: Tensor, grad: Tensor, saved: Tensors, options: Options
    ) -> None:
        """`total` is contiguous, with the type and shape of the input."""

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        total = saved[0].new_zeros(saved[0].shape)
        self.add_gradient(backend, total, grad, saved, options)
        return (total,)

    def __init__(self) -> None:
        super().__init__()
        self.apply_passing = _make_passing_function(self)


# The two routes that are not a backend's kernels.
_REGISTERED, _REFERENCE = "registered", "reference"


def dispatch(op: Op, inputs: Tensors, options: Options = ()) -> Tensors:
    """Runs `op` in the fastest way that is right for these tensors and this context."""
    route = route_of(inputs)
    if isinstance(route, str):
        if route == _REFERENCE:
            return op.reference(inputs, options)
        return op.registered(*inputs, *options)
    if torch.is_grad_enabled():
        for t in inputs:
            if t is not None and t.requires_grad:
                return op.apply((route, options), *inputs)
    return op.forward(route, inputs, options, False)


def dispatch_passing(op: PassingOp, x: Tensor, options: Options) -> Tensors:
    """`x`, which exactly one op may then use, followed by the results of `op`."""
    if x.requires_grad and torch.is_grad_enabled() and not isinstance(route := route_of((x,)), str):
        return op.apply_passing((route, options), x)
    return x, *dispatch(op, (x,), options)


def route_of(tensors: Tensors) -> Backend | str:
    # These come first: a registered op would give them a zero derivative, or a program that cannot
    # run without this package.
    if torch_private.in_func_transform() or torch_private.in_forward_ad():
        return _REFERENCE
    first = tensors[0]
    if torch.compiler.is_compiling():
        return _REGISTERED if not _is_exporting() and _has_kernels(first.device) else _REFERENCE
    if torch_private.in_jit_trace():
        if torch.onnx.is_in_onnx_export():
            torchscript.refuse()
        return _REFERENCE
    backend = backends.select(first.device)
    if backend is backends.REFERENCE:
        return _REGISTERED if first.is_meta else _REFERENCE
    if torch_private.dispatch_modes():
        return _REGISTERED
    for t in tensors:
        if t is None:
            continue
        if type(t) not in torch_private.PLAIN_TENSORS:
            return _REGISTERED
        # These hold no values, or not the ones in memory: batched gradients, for one.
        if not torch_private.has_storage(t) or t.is_neg() or torch_private.is_lazy_zero(t):
            return _REFERENCE
    return backend


def has_values(x: Tensor) -> bool:
    """Whether `x` holds numbers that Python may read, with nothing tracing it."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in torch_private.PLAIN_TENSORS
        or x.is_meta
        or torch_private.in_func_transform()
        or torch_private.in_jit_trace()
        or torch_private.dispatch_modes()
    ) and bool(x.numel())


@torch_private.assume_constant_result
def _is_exporting() -> bool:
    # Asked outside the trace, because torch 2.11's compiler answers yes under torch.compile too.
    return torch.compiler.is_exporting()


@torch_private.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return backends.select(device) is not backends.REFERENCE or device == _META


_META = torch.device("meta")


def _spread(found: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def _backward(
    op: Op, saved: Tensors, options: Options, grad: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    if grad is None:
        return [None] * len(wanted)
    route = _REFERENCE if torch.is_grad_enabled() else route_of((grad, *saved))
    if not isinstance(route, str):
        return op.backward(route, grad, saved, options, wanted)
    if route == _REFERENCE or isinstance(op, ServingOp):
        return op.reference_backward(grad, saved, options, wanted)
    return _spread(op.registered_backward(grad, list(saved), list(wanted), *options), wanted)


def _remember(op: Op, ctx: Any, inputs: Tensors, options: Options, outputs: Tensors) -> None:
    ctx.options = options
    ctx.save_for_backward(*op.save(inputs, outputs))
    ctx.set_materialize_grads(False)


def _make_function(op: Op) -> Any:
    # forward takes ctx: a separate setup_context would triple the cost of a small call.
    def forward(ctx: Any, call: tuple[Backend, Options], *inputs: Tensor) -> Tensors:
        backend, options = call
        outputs = op.forward(backend, inputs, options, True)
        _remember(op, ctx, inputs, options, outputs)
        return tuple(outputs[: op.results])

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        return (
            None,
            *_backward(op, ctx.saved_tensors, ctx.options, grad, ctx.needs_input_grad[1:]),
        )

    return _function(op, forward, backward)


def _make_passing_function(op: PassingOp) -> Any:
    def forward(ctx: Any, call: tuple[Backend, Options], x: Tensor) -> Tensors:
        backend, options = call
        outputs = op.forward(backend, (x,), options, True)
        _remember(op, ctx, (x,), options, outputs)
        return x, *outputs[: op.results]

    def backward(ctx: Any, total: Tensor | None, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return None, total
        saved = ctx.saved_tensors
        if total is not None and total.is_contiguous() and not torch.is_grad_enabled():
            route = route_of((grad, total, *saved))
            if not isinstance(route, str):
                op.add_gradient(route, total, grad, saved, ctx.options)
                return None, total
        (own,) = _backward(op, saved, ctx.options, grad, (True,))
        return None, own if total is None or own is None else total + own

    return _function(op, forward, backward)


def _function(op: Op, forward: Callable[..., Tensors], backward: Callable[..., Gradients]) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return torch_private.bare_apply(type(type(op).__name__, (torch.autograd.Function,), methods))


def _register(op: Op) -> tuple[Any, Any]:
    """Defines torch.ops.order_calib.<name> and <name>_backward."""
    count = op.input_schema.count("Tensor")
    options = op.option_schema and f", {op.option_schema}"

    def run_forward(backend: Backend | None, *args: Any) -> list[Tensor]:
        return list(op.forward(backend, args[:count], args[count:], True))

    def run_backward(
        backend: Backend | None, grad: Tensor, saved: Tensors, wanted: list[bool], *options: Any
    ) -> list[Tensor]:
        grads = op.backward(backend, grad, saved, options, wanted)
        return [grad for grad, want in zip(grads, wanted, strict=True) if want and grad is not None]

    def define(name: str, run: Callable[..., list[Tensor]], arguments: str) -> Any:
        defined = torch.library.custom_op(
            f"order_calib::{name}",
            lambda *args: run(backends.select(args[0].device), *args),
            mutates_args=(),
            schema=f"({arguments}{options}) -> Tensor[]",
        )
        defined.register_fake(lambda *args: run(None, *args))
        return defined

    forward = define(op.name, run_forward, op.input_schema)
    if not isinstance(op, ServingOp):
        define(f"{op.name}_backward", run_backward, "Tensor grad, Tensor?[] saved, bool[] wanted")

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        _remember(op, ctx, inputs[:count], inputs[count:], output)

    def differentiate(ctx: Any, grads: Gradients) -> Gradients:
        found = _backward(
            op, ctx.saved_tensors, ctx.options, grads[0], ctx.needs_input_grad[:count]
        )
        return (*found, *[None] * len(ctx.options))

    forward.register_autograd(differentiate, setup_context=setup_context)
    packets = torch.ops.order_calib
    backward = getattr(packets, f"{op.name}_backward", None)
    return getattr(packets, op.name).default, None if backward is None else backward.default
