from collections.abc import Sequence

import torch
from torch import Tensor

from order_calib.reference import head
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch


def top(x: Tensor, k: int) -> Tensor:
    """The first `k` indices that `sort` would give along the last axis, in one pass."""
    return dispatch(TOP, (x.detach(),), (k,))[0]


class Top(Op):
    name = "top"
    input_schema = "Tensor x"
    option_schema = "int k"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, (k,) = inputs[0].contiguous(), options
        indices = x.new_empty((*x.shape[:-1], k), dtype=torch.int64)
        if backend is not None and x.numel():
            width = x.shape[-1]
            backend.launch(
                "top", x.device, rows=x.numel() // width, width=width, k=k, x=x, indices=indices
            )
        return (indices,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        return (None,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (head.top(inputs[0], options[0]),)


TOP = Top()
