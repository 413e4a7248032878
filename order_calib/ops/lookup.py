from collections.abc import Sequence

from torch import Tensor

from order_calib.ops.rows import split_shape
from order_calib.reference import table as reference
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh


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
    input_schema = "Tensor x, Tensor table"
    option_schema = "int dim, int first_knot, int exponent"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, table = (t.contiguous() for t in inputs)
        out = table.new_empty(x.shape)
        if backend is not None and x.numel():
            top = x.amax(options[0]).to(table.dtype).contiguous()
            _launch(backend, options, x, table, top=top, out=out)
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
            _launch(
                backend,
                options,
                x,
                table,
                grad=grad.contiguous(),
                out=grad_x,
                grad_table=grad_table,
            )
        return grad_x, grad_table

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, table = inputs
        return (reference.lookup(x, table, *options),)


def _launch(
    backend: Backend, options: Options, x: Tensor, table: Tensor, **others: Tensor | None
) -> None:
    dim, first_knot, exponent = options
    outer, width, inner = split_shape(x.shape, dim)
    backend.launch(
        "lookup",
        x.device,
        outer=outer,
        inner=inner,
        width=width,
        panels=table.shape[0] - 2,
        first_knot=first_knot,
        step=2.0**exponent,
        x=x,
        table=table,
        **others,
    )


LOOKUP = Lookup()
