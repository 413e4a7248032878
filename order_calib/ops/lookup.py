from collections.abc import Sequence

from torch import Tensor

from order_calib.backends import Backend, arrays
from order_calib.ops.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh
from order_calib.ops.rows import split_shape
from order_calib.reference import table as reference


def lookup(x: Tensor, table: Tensor, dim: int, first_knot: int, exponent: int) -> Tensor:
    """Maps every logit through an increasing table, in weak order along `dim`.

    Args:
        x: Logits.
        table: (panels + 2, 2), in the type that `x` is computed in. See csrc/core/table.h.
        dim: The axis of classes, not negative.
        first_knot: Where the panels start, in steps from zero.
        exponent: A step is `2 ** exponent` wide.
    """
    return dispatch(LOOKUP, (x, table), (dim, first_knot, exponent))[0]


class Lookup(Op):
    name = "lookup"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, table = (t.contiguous() for t in inputs)
        out = table.new_empty(x.shape)
        if backend is not None and x.numel():
            top = x.amax(options[0]).to(table.dtype).contiguous()
            _launch(backend, options, x, top, table, None, out, None)
        return (out,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        x, table = (t.contiguous() for t in saved)
        grad_x = fresh(x) if wanted[0] else None
        grad_table = table.new_zeros(table.shape) if wanted[1] else None
        if backend is not None and x.numel():
            _launch(backend, options, x, None, table, grad.contiguous(), grad_x, grad_table)
        return grad_x, grad_table

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, table = inputs
        return (reference.lookup(x, table, *options),)


def _launch(
    backend: Backend,
    options: Options,
    x: Tensor,
    top: Tensor | None,
    table: Tensor,
    *others: Tensor | None,
) -> None:
    dim, first_knot, exponent = options
    outer, width, inner = split_shape(x.shape, dim)
    panels = len(table) - 2, first_knot, 2.0**exponent
    backend.launch(
        "lookup", x.device, outer, inner, width, *panels, *arrays(x, top, table, *others)
    )


LOOKUP = Lookup()
