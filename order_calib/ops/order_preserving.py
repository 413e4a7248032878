from torch import Tensor

from order_calib import reference
from order_calib.ops import rows
from order_calib.runtime import checks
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


def order_preserving(
    x: Tensor,
    m: Tensor,
    *,
    dim: int = -1,
    gate: checks.Gate = "abs",
    activation: str | None = None,
    anchor: str = "top",
) -> Tensor:
    """Sorts each row, multiplies each gap by a slope, adds up and unsorts (Rahimi et al., 2020).

    With `y` the row in descending order, the results in that order differ by
    `f[i] - f[i + 1] = gate(y[i] - y[i + 1]) * m[i]`. The order is kept strictly, in floating point:
    distinct logits give distinct results and ties give ties. Only `-inf` is a mask.

    Args:
        x: Logits, with classes along `dim`. Half types give a float32 result.
        m: One entry a class, by rank: the slopes, then the offset. Either one axis, or the axes of
            `x` with any but `dim` of size 1. A slope at or below zero counts as zero.
        dim: The axis of classes.
        gate: "abs", "square", or an elementwise callable, which runs on the reference.
        activation: "softplus" to pass the slopes through it first.
        anchor: Whether the "top" or the "bottom" finite logit takes the offset.

    >>> import torch
    >>> order_preserving(torch.tensor([1.0, 4.0, 2.0]), torch.tensor([2.0, 3.0, 10.0]))
    tensor([ 3., 10.,  6.])
    """
    if callable(gate):
        return reference.order_preserving(
            x, m, dim=dim, gate=gate, activation=activation, anchor=anchor
        )
    dim = checks.check_rows("x", x, dim)
    checks.check_formula(gate, activation, anchor)
    inputs = x, checks.prepare_m("x", x, m, dim)
    return dispatch(ORDER_PRESERVING, inputs, rows.pack_options(dim, gate, activation, anchor))[0]


class OrderPreserving(Op):
    name = "order_preserving"
    input_schema = "Tensor x, Tensor m"
    option_schema = rows.OPTION_SCHEMA

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, m = inputs
        out = fresh(x, checks.result_type(x))
        order = fresh(x, rows.order_type(x.shape[options[0]])) if training else None
        rows.launch(backend, "order_preserving", options, x=x, m=m, order=order, out=out)
        return (out,) if order is None else (out, order)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x, m, order = saved
        kernel = "order_preserving_backward"
        return rows.launch_backward(
            backend, kernel, options, wanted, grad=grad, x=x, m=m, order=order.contiguous()
        )

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (reference.order_preserving(*inputs, **rows.unpack_options(options)),)

    def samples(self, draw: Draw) -> Samples:
        for width in rows.SAMPLE_WIDTHS:
            yield (draw(3, width), draw(3, width)), rows.pack_options(1)
        yield (draw(300, 100), draw(1, 100)), rows.pack_options(1, "square", "softplus", "bottom")
        # Many wide rows are permuted in a way of their own.
        yield (draw(32, 8193), draw(1, 8193)), rows.pack_options(1)


ORDER_PRESERVING = register(OrderPreserving())
