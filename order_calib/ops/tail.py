from collections.abc import Sequence

from torch import Tensor

from order_calib.backends import Backend, arrays
from order_calib.ops.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh
from order_calib.reference import head


def tail(x: Tensor, indices: Tensor, heights: Tensor, slope: Tensor, edge: Tensor) -> Tensor:
    """Writes rows whose heads have been mapped, and continues each with one slope.

    Args:
        x: Logits, (..., n).
        indices: The result of `top`, (..., k).
        heights: The results for those classes, (..., k), in the type that `x` is computed in.
        slope: (..., 1), in the same type.
        edge: The head's last logit, likewise. Its gradient largely cancels against that of the
            heights, which must not happen in a half type.
    """
    # It has no options, but torch.library cannot differentiate an op with an empty list.
    return dispatch(TAIL, (x, indices, heights, slope, edge), (0,))[0]


class Tail(Op):
    name = "tail"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, heights = inputs[0], inputs[2]
        out = heights.new_empty(x.shape)
        _launch(backend, inputs, None, out, None, None, None)
        return (out,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        grad_x, *others = map(fresh, (saved[0], *saved[2:]))
        _launch(backend, saved, grad.contiguous(), grad_x, *others)
        return grad_x, None, *others

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (head.tail(*inputs),)


def _launch(backend: Backend | None, inputs: Tensors, *others: Tensor | None) -> None:
    x, indices = inputs[:2]
    if backend is not None and x.numel():
        dense, width = [t.contiguous() for t in inputs], x.shape[-1]
        sizes = x.numel() // width, width, indices.shape[-1]
        backend.launch("tail", x.device, *sizes, *arrays(*dense, *others))


TAIL = Tail()
