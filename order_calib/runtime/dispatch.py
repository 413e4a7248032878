"""Decides, for every op and call, between the kernels, the registered op and the reference."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from order_calib.runtime import backends, torch_private, torchscript
from order_calib.runtime.backends import Backend
from order_calib.runtime.op import Gradients, Op, Options, Runner, Tensors, Wanted, spread
from order_calib.runtime.torch_private import PLAIN_TENSORS, has_storage, is_lazy_zero

_Op = TypeVar("_Op", bound=Op)

# Every op that has been registered.
OPS: list[Op] = []

# The two routes that are not a backend's kernels.
_REGISTERED = "registered"
_REFERENCE = "reference"


def dispatch(op: Op, inputs: Tensors, options: Options = ()) -> Tensors:
    """Runs `op` in the fastest way that is right for these tensors and this context."""
    return dispatch_if_supported(op, inputs, options) or op.reference(inputs, options)


def dispatch_if_supported(op: Op, inputs: Tensors, options: Options) -> Tensors:
    """Gives no results if the backend has no kernel, to a caller that has a better way then."""
    if not op.supports(inputs, options):
        return ()
    route = route_of(inputs)
    if isinstance(route, str):
        if route == _REFERENCE:
            return op.reference(inputs, options)
        return op.registered(*inputs, *options)
    if needs_gradient(*inputs):
        return op.apply((route, options), *inputs)
    return op.forward(route, inputs, options, False)


def needs_gradient(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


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
        if type(t) not in PLAIN_TENSORS:
            return _REGISTERED
        # These hold no values, or not the ones in memory: batched gradients, for one.
        if not has_storage(t) or t.is_neg() or is_lazy_zero(t):
            return _REFERENCE
    return backend if first.numel() else _REGISTERED


def has_values(x: Tensor) -> bool:
    """Whether `x` holds numbers that Python may read, with nothing tracing it."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN_TENSORS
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
    return backends.select(device) is not backends.REFERENCE or device.type == "meta"


def remember(op: Op, ctx: Any, inputs: Tensors, options: Options, outputs: Tensors) -> None:
    ctx.options = options
    ctx.save_for_backward(*op.save(inputs, outputs))
    ctx.set_materialize_grads(False)


def differentiate(op: Op, ctx: Any, grad: Tensor | None, wanted: Wanted) -> Tensors:
    """The backward pass for what `remember` has kept, by the route that suits it now."""
    if grad is None:
        return [None] * len(wanted)
    saved = ctx.saved_tensors
    options = ctx.options
    route = _REFERENCE if torch.is_grad_enabled() else route_of((grad, *saved))
    if route == _REFERENCE or not op.supports_backward(saved, options, wanted):
        return op.reference_backward(grad, saved, options, wanted)
    if isinstance(route, str):
        return spread(op.registered_backward(grad, list(saved), list(wanted), *options), wanted)
    return op.backward(route, grad, saved, options, wanted)


def register(op: _Op) -> _Op:
    """Makes `op` ready for `dispatch`."""

    # forward takes ctx: a separate setup_context would triple the cost of a small call.
    def forward(ctx: Any, call: tuple[Backend, Options], *inputs: Tensor) -> Tensors:
        backend, options = call
        outputs = op.forward(backend, inputs, options, True)
        remember(op, ctx, inputs, options, outputs)
        return tuple(outputs[: op.results])

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        return None, *differentiate(op, ctx, grad, ctx.needs_input_grad[1:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(type(op).__name__, (torch.autograd.Function,), methods)
    op.apply = torch_private.bare_apply(function)
    _register_with_torch(op)
    OPS.append(op)
    return op


def _register_with_torch(op: Op) -> None:
    """Defines torch.ops.order_calib.<name> and <name>_backward. They also take empty inputs."""
    count = op.input_schema.count("Tensor")
    option_schema = op.option_schema and f", {op.option_schema}"

    def forward(backend: Runner, *args: Any) -> Tensors:
        return list(op.forward(backend, args[:count], args[count:], True))

    def backward(
        backend: Runner, grad: Tensor, saved: Tensors, wanted: Wanted, *options: Any
    ) -> Tensors:
        grads: Tensors = op.backward(backend, grad, saved, options, wanted)
        found = [t for t, want in zip(grads, wanted, strict=True) if want]
        # A sum over no rows is zero.
        return found if backend else [torch.zeros_like(t) for t in found]

    def define(name: str, run: Callable[..., Tensors], input_schema: str) -> Any:
        def run_kernels(first: Tensor, *rest: Any) -> Tensors:
            return run(backends.select(first.device) if first.numel() else None, first, *rest)

        schema = f"({input_schema}{option_schema}) -> Tensor[]"
        defined = torch.library.custom_op(
            f"order_calib::{name}", run_kernels, mutates_args=(), schema=schema
        )
        defined.register_fake(lambda *args: run(None, *args))
        return defined

    def setup_context(ctx: Any, inputs: Tensors, output: Tensors) -> None:
        remember(op, ctx, inputs[:count], inputs[count:], output)

    def gradients(ctx: Any, grads: Gradients) -> Gradients:
        found = differentiate(op, ctx, grads[0], ctx.needs_input_grad[:count])
        return (*found, *[None] * len(ctx.options))

    backward_name = f"{op.name}_backward"
    define(op.name, forward, op.input_schema).register_autograd(
        gradients, setup_context=setup_context
    )
    define(backward_name, backward, "Tensor grad, Tensor?[] saved, bool[] wanted")
    op.registered = getattr(torch.ops.order_calib, op.name).default
    op.registered_backward = getattr(torch.ops.order_calib, backward_name).default
