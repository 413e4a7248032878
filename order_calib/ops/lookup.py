import torch
from torch import Tensor
from torch.nn import functional

from order_calib.ops.rows import split_shape
from order_calib.reference import table as reference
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
    in_type,
)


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


def temper(x: Tensor, log_temperature: Tensor, dim: int) -> Tensor:
    """The same for a division, whose parameter is one number."""
    return dispatch(TEMPER, (x, log_temperature), (dim, 0, 0))[0]


class Lookup(Op):
    name = "lookup"
    input_schema = "Tensor x, Tensor table"
    option_schema = "int dim, int first_knot, int exponent"

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, table = inputs
        dim = options[0]
        out = fresh(x, table.dtype)
        top = None
        finds_tops = (
            backend
            and dim == x.ndim - 1
            and backend.ask(f"{self.name}_finds_tops", {"width": x.shape[dim]})
        )
        if not finds_tops:
            top = in_type(table.dtype, x.amax(dim))
        self._launch(backend, inputs, options, top=top, out=out)
        return (out,)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        grad_x, grad_table = fresh_gradients(saved, wanted)
        self._launch(
            backend, saved, options, grad=grad.contiguous(), out=grad_x, grad_table=grad_table
        )
        return grad_x, grad_table

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (reference.lookup(*inputs, *options),)

    def samples(self, draw: Draw) -> Samples:
        # A GPU holds a small table in shared memory, and a large one not.
        for panels in (30, 5000):
            slopes = draw(panels + 2).exp()
            table = torch.stack([functional.pad(slopes[1:-1].cumsum(0), (2, 0)), slopes], 1)
            yield (draw(3, 100), table), (1, -3, 0)
        yield (draw(3, 100), table.detach()), (1, -3, 0)

    def _launch(
        self, backend: Runner, inputs: Tensors, options: Options, **others: Tensor | None
    ) -> None:
        if backend is None:
            return
        x, table = inputs
        dim, first_knot, exponent = options
        outer, width, inner = split_shape(x.shape, dim)
        backend.launch(
            self.name,
            x.device,
            outer=outer,
            inner=inner,
            width=width,
            panels=table.numel() // 2 - 2,
            first_knot=first_knot,
            step=2.0**exponent,
            x=x.contiguous(),
            table=table.contiguous(),
            **others,
        )


class Temper(Lookup):
    """Its kernels read the parameter in place of a table."""

    name = "temper"

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, log_temperature = inputs
        return (reference.lookup(x, reference.line(log_temperature), *options),)

    def samples(self, draw: Draw) -> Samples:
        for dim in (0, 1):
            yield (draw(3, 100), draw(1)), (dim, 0, 0)


LOOKUP = register(Lookup())
TEMPER = register(Temper())
