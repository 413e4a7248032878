import torch
from torch import Tensor

from order_calib.ops.rows import launch_dense
from order_calib.reference import equal_rows as reference
from order_calib.runtime.dispatch import dispatch, register
from order_calib.runtime.op import Draw, Op, Options, Runner, Samples, Tensors


def equal_rows(x: Tensor) -> Tensor:
    """For each row along the last axis, the flat index of the first row that is equal to it."""
    return dispatch(EQUAL_ROWS, (x.detach(),))[0]


class EqualRows(Op):
    name = "equal_rows"
    input_schema = "Tensor x"

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        (x,) = inputs
        first = x.new_empty(x.shape[:-1], dtype=torch.int64)
        launch_dense(backend, "equal_rows", x, first=first)
        return (first,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (reference.equal_rows(*inputs),)

    def samples(self, draw: Draw) -> Samples:
        yield (draw(100, 2).detach().round(),), ()


EQUAL_ROWS = register(EqualRows())
