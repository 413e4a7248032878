from typing import Any

import torch
from torch import Tensor

from order_calib.ops.rows import launch_dense, order_type
from order_calib.reference import modules
from order_calib.runtime import checks, torch_private
from order_calib.runtime.dispatch import (
    differentiate,
    dispatch,
    needs_gradient,
    register,
    remember,
    route_of,
)
from order_calib.runtime.op import (
    Draw,
    Gradients,
    Op,
    Options,
    Runner,
    Samples,
    Tensors,
    Wanted,
    fresh,
)


def features(x: Tensor, ranks: int = 0) -> tuple[Tensor, Tensor, Tensor | None]:
    """What a network sees of each row: bounded, with the lowest other logit in place of each mask.

    Args:
        x: Logits, with classes last.
        ranks: How many of the largest logits it sees, in order. With 0 it sees the row by class.

    Returns:
        `x` again, to be given to `map_rows` or `map_head` and to nothing else; the features; and
        with `ranks`, the order that `map_rows` takes, or for a head the result of `top`.
    """
    route = route_of((x,))
    if needs_gradient(x) and not isinstance(route, str):
        x, seen, *order = _pass_on(route, ranks, x)
    else:
        seen, *order = dispatch(FEATURES, (x,), (ranks,))
    return x, seen, order[0] if ranks else None


class Features(Op):
    name = "features"
    input_schema = "Tensor x"
    option_schema = "int ranks"
    results = 2

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        (x,) = inputs
        (ranks,) = options
        if not ranks:
            out = fresh(x, checks.result_type(x))
            launch_dense(backend, "features", x, out=out)
            return (out,)
        if ranks == x.shape[-1]:
            order = fresh(x, order_type(ranks))
        else:
            order = x.new_empty((*x.shape[:-1], ranks), dtype=torch.int64)
        out = fresh(order, checks.result_type(x))
        launch_dense(backend, "features", x, ranks=ranks, order=order, out=out)
        return out, order

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        total = fresh(saved[0]).zero_()
        _add_gradient(backend, total, grad, saved, *options)
        return (total,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return modules.features(*inputs, *options)

    def samples(self, draw: Draw) -> Samples:
        for ranks in (0, 8, 300):
            x = draw(3, 300)
            for stored in (x, x.half(), x.bfloat16()):
                yield (stored,), (ranks,)


def _add_gradient(backend: Runner, total: Tensor, grad: Tensor, saved: Tensors, ranks: int) -> None:
    """`total` is contiguous, with the type and shape of `x`."""
    x = saved[0]
    launch_dense(
        backend,
        "features",
        x,
        ranks=ranks,
        order=saved[1].contiguous() if ranks else None,
        grad=grad.contiguous(),
        spare=fresh(grad) if ranks == x.shape[-1] else None,
        out=total,
    )


class _PassingOn(torch.autograd.Function):
    """The op, which also hands its input on to a later op.

    The backward pass then adds to the gradient that the later op made, in place. That saves a pass
    over the rows, and two for a head, whose own gradient is nearly all zeros.
    """

    @staticmethod
    def forward(ctx: Any, backend: Runner, ranks: int, x: Tensor) -> Tensors:
        outputs = FEATURES.forward(backend, (x,), (ranks,), True)
        remember(FEATURES, ctx, (x,), (ranks,), outputs)
        return x, *outputs

    @staticmethod
    def backward(ctx: Any, total: Tensor | None, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return None, None, total
        if total is not None and total.is_contiguous() and not torch.is_grad_enabled():
            saved = ctx.saved_tensors
            route = route_of((grad, total, *saved))
            if not isinstance(route, str):
                _add_gradient(route, total, grad, saved, *ctx.options)
                return None, None, total
        (own,) = differentiate(FEATURES, ctx, grad, (True,))
        return None, None, own if total is None else total + own


FEATURES = register(Features())
_pass_on = torch_private.bare_apply(_PassingOn)
