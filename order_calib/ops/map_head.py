from torch import Tensor

from order_calib.ops.rows import launch_dense, order_type
from order_calib.reference import head, modules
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
)


def map_head(x: Tensor, m: Tensor, indices: Tensor, *, softplus: bool, zero_top: bool) -> Tensor:
    """`map_rows` on each row's head, and one slope for the rest of the row.

    `indices` is the result of `top`. `m` has its shape, and the last entry is the tail's slope.
    """
    return dispatch(MAP_HEAD, (x, m, indices), (softplus, zero_top))[0]


class MapHead(Op):
    name = "map_head"
    input_schema = "Tensor x, Tensor m, Tensor indices"
    option_schema = "bool softplus, bool zero_top"

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, m, _ = inputs
        out = fresh(x, m.dtype)
        order = fresh(m, order_type(m.shape[-1])) if training else None
        _launch(backend, inputs, options, order=order, out=out)
        return (out,) if order is None else (out, order)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x, m, indices, order = saved
        grad_x, grad_m = fresh(x), fresh(m)
        _launch(
            backend,
            (x, m, indices),
            options,
            order=order.contiguous(),
            grad=grad.contiguous(),
            out=grad_x,
            grad_m=grad_m,
        )
        return grad_x, grad_m, None

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (modules.map_head(*inputs, *options),)

    def samples(self, draw: Draw) -> Samples:
        x = draw(3, 5000)
        yield (x, draw(3, 8), head.top(x, 8)), (True, False)


def _launch(backend: Runner, inputs: Tensors, options: Options, **others: Tensor | None) -> None:
    x, m, indices = inputs
    softplus, zero_top = options
    launch_dense(
        backend,
        "head",
        x,
        k=m.shape[-1],
        softplus=softplus,
        zero_top=zero_top,
        m=m.contiguous(),
        indices=indices.contiguous(),
        **others,
    )


MAP_HEAD = register(MapHead())
