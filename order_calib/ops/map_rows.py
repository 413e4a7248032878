import torch
from torch import Tensor

from order_calib.ops.features import features
from order_calib.ops.rows import order_type
from order_calib.reference import modules
from order_calib.runtime.dispatch import dispatch, register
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
    fresh_gradients,
)


def map_rows(
    x: Tensor, m: Tensor, order: Tensor | None = None, *, softplus: bool, zero_top: bool
) -> Tensor:
    """`order_preserving` as a module needs it: with finite masks, and the row's own offset.

    Args:
        x: Logits, with classes last.
        m: The slope below each rank, in the shape of `x` and the type that it is computed in. The
            last is not read.
        order: What `features` or `sort` gave for the whole row, which may save a second sort.
        softplus: Whether `m` goes through a softplus that is 1 at zero.
        zero_top: Whether the largest result is 0, with a margin over the next. Otherwise it is the
            largest logit.
    """
    return dispatch(MAP_ROWS, (x, m, order), (softplus, zero_top))[0]


class MapRows(Op):
    name = "map_rows"
    input_schema = "Tensor x, Tensor m, Tensor? order"
    option_schema = "bool softplus, bool zero_top"

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, m, order = inputs
        out = fresh(m)
        if _is_narrow(order):
            _launch(backend, "order_preserving_presorted", options, x=x, m=m, order=order, out=out)
            return (out,)
        found = fresh(x, order_type(x.shape[-1])) if training else None
        _launch(backend, "order_preserving", options, x=x, m=m, order=found, out=out)
        return (out,) if found is None else (out, found)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        x, m, order = inputs
        return x, m, order if _is_narrow(order) else outputs[1]

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x, m, order = saved
        grad_x, grad_m, _ = fresh_gradients(saved, wanted)
        _launch(
            backend,
            "order_preserving_backward",
            options,
            x=x,
            m=m,
            order=order,
            grad=grad,
            out=grad_x,
            grad_m=grad_m,
        )
        return grad_x, grad_m, None

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, m, order = inputs
        return (modules.map_rows(x, m, None if _is_narrow(order) else order, *options),)

    def samples(self, draw: Draw) -> Samples:
        for width in (10, 300, 8193):
            x = draw(3, width)
            yield (x, draw(3, width), None), (True, True)
            yield (x, draw(3, width), features(x.detach(), width)[2]), (True, False)


def _is_narrow(order: Tensor | None) -> bool:
    """Whether this is the kernels' own order. They read no other, and the reference cannot."""
    return order is not None and order.dtype != torch.int64


def _launch(
    backend: Runner, kernel: str, options: Options, x: Tensor, **others: Tensor | None
) -> None:
    if backend is None:
        return
    softplus, zero_top = options
    width = x.shape[-1]
    views = {name: (t.contiguous(), width, 1, 1) for name, t in others.items() if t is not None}
    backend.launch(
        "rows",
        x.device,
        kernel=kernel,
        outer=x.numel() // width,
        inner=1,
        width=width,
        classes_last=True,
        module=True,
        softplus=softplus,
        zero_top=zero_top,
        x=(x.contiguous(), width, 1, 1),
        **views,
    )


MAP_ROWS = register(MapRows())
