import torch
from torch import Tensor

from order_calib import reference
from order_calib.ops import rows
from order_calib.reference.rows import Sorted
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


def sort(x: Tensor, *, dim: int = -1) -> Sorted:
    """Sorts each row, descending and stable, and returns its `values` and their int64 `indices`.

    The order is that of `torch.sort(x, descending=True, stable=True)`: the zeros tie, and NaN comes
    first. Half types give float32 values.

    >>> sort(torch.tensor([1.0, 4.0, 1.0]))
    Sorted(values=tensor([4., 1., 1.]), indices=tensor([1, 0, 2]))
    """
    dim = checks.check_rows("x", x, dim)
    return Sorted(*dispatch(SORT, (x,), (dim,)))


class Sort(Op):
    name = "sort"
    input_schema = "Tensor x"
    option_schema = "int dim"
    results = 2

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        (x,) = inputs
        values = fresh(x, checks.result_type(x))
        indices = fresh(x, torch.int64)
        rows.launch(backend, "sort", rows.pack_options(*options), x=x, order=indices, out=values)
        return values, indices

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        # The gradient needs only the type of x.
        return outputs[1], inputs[0].new_empty(0)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        indices, like_x = saved
        out = like_x.new_empty(grad.shape)
        options = rows.pack_options(*options)
        rows.launch(backend, "sort_backward", options, order=indices, grad=grad, out=out)
        return (out,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return reference.sort(inputs[0], dim=options[0])

    def reference_backward(
        self, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        indices, like_x = saved
        return (torch.zeros_like(grad).scatter(options[0], indices, grad).to(like_x.dtype),)

    def samples(self, draw: Draw) -> Samples:
        for width in rows.SAMPLE_WIDTHS:
            yield (draw(3, width),), (1,)


SORT = register(Sort())
