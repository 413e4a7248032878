from collections.abc import Sequence

import torch
from torch import Tensor

from order_calib.reference import equal_rows as reference
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch


def equal_rows(x: Tensor) -> Tensor:
    """For each row along the last axis, the flat index of the first row that is equal to it."""
    return dispatch(EQUAL_ROWS, (x.detach(),))[0]


class EqualRows(Op):
    name = "equal_rows"
    input_schema = "Tensor x"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x = inputs[0].contiguous()
        first = x.new_empty(x.shape[:-1], dtype=torch.int64)
        if backend is not None and (count := first.numel()):
            backend.launch("equal_rows", x.device, count=count, width=x.shape[-1], x=x, first=first)
        return (first,)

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
        return (reference.equal_rows(inputs[0]),)


EQUAL_ROWS = EqualRows()
