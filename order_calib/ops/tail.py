from collections.abc import Sequence

from torch import Tensor

from order_calib.backends import Backend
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
    return dispatch(TAIL, (x, indices, heights, slope, edge))[0]


class Tail(Op):
    name = "tail"
    input_schema = "Tensor x, Tensor indices, Tensor heights, Tensor slope, Tensor edge"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, heights = inputs[0], inputs[2]
        out = heights.new_empty(x.shape)
        _launch(backend, inputs, out=out)
        return (out,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        grad_x, heights, slope, edge = map(fresh, (saved[0], *saved[2:]))
        others = {"grad_heights": heights, "grad_slope": slope, "grad_edge": edge}
        _launch(backend, saved, grad=grad.contiguous(), out=grad_x, **others)
        return grad_x, None, heights, slope, edge

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (head.tail(*inputs),)


def _launch(backend: Backend | None, inputs: Tensors, **others: Tensor) -> None:
    if backend is not None and inputs[0].numel():
        x, indices, heights, slope, edge = (t.contiguous() for t in inputs)
        sizes = {"rows": x.numel() // x.shape[-1], "width": x.shape[-1], "k": indices.shape[-1]}
        head = {"indices": indices, "heights": heights, "slope": slope, "edge": edge}
        backend.launch("tail", x.device, x=x, **sizes, **head, **others)


TAIL = Tail()
