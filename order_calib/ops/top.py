import torch
from torch import Tensor

from order_calib.ops.rows import launch_dense
from order_calib.reference import head
from order_calib.runtime.dispatch import dispatch, register
from order_calib.runtime.op import Draw, Op, Options, Runner, Samples, Tensors


def top(x: Tensor, k: int) -> Tensor:
    """The first `k` indices that `sort` would give along the last axis, in one pass."""
    return dispatch(TOP, (x.detach(),), (k,))[0]


class Top(Op):
    name = "top"
    input_schema = "Tensor x"
    option_schema = "int k"

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        (x,) = inputs
        (k,) = options
        indices = x.new_empty((*x.shape[:-1], k), dtype=torch.int64)
        launch_dense(backend, "top", x, k=k, indices=indices)
        return (indices,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (head.top(*inputs, *options),)

    def samples(self, draw: Draw) -> Samples:
        yield (draw(3, 20000).detach(),), (8,)


TOP = register(Top())
