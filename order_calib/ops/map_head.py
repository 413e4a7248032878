from collections.abc import Sequence

from torch import Tensor

from order_calib.ops.rows import order_type
from order_calib.reference import modules
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh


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
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, m, _ = inputs
        out = fresh(x, m.dtype)
        order = fresh(m, order_type(m.shape[-1])) if training else None
        _launch(backend, inputs, options, order=order, out=out)
        return (out,) if order is None else (out, order)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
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
        x, m, indices = inputs
        return (modules.map_head(x, m, indices, *options),)


def _launch(
    backend: Backend | None, inputs: Tensors, options: Options, **others: Tensor | None
) -> None:
    (x, m, indices), (softplus, zero_top) = inputs, options
    if backend is not None and x.numel():
        width = x.shape[-1]
        backend.launch(
            "head",
            x.device,
            rows=x.numel() // width,
            width=width,
            k=m.shape[-1],
            softplus=softplus,
            zero_top=zero_top,
            x=x.contiguous(),
            m=m.contiguous(),
            indices=indices.contiguous(),
            **others,
        )


MAP_HEAD = MapHead()
