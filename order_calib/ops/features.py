import torch
from torch import Tensor

from order_calib.ops.rows import order_type
from order_calib.reference import modules
from order_calib.runtime import checks
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Options, PassingOp, Tensors, dispatch_passing, fresh


def features(x: Tensor, ranks: int = 0) -> tuple[Tensor, Tensor, Tensor | None]:
    """What a network sees of each row: bounded, with the lowest other logit in place of each mask.

    Args:
        x: Logits, with classes last.
        ranks: How many of the largest logits it sees, in order. With 0 it sees the row by class.

    Returns:
        `x` again, to be given to `map_rows` or `map_head` and to nothing else; the features; and
        with `ranks`, the order that `map_rows` takes, or for a head the result of `top`.
    """
    x, seen, *order = dispatch_passing(FEATURES, x, (ranks,))
    return x, seen, order[0] if ranks else None


class Features(PassingOp):
    name = "features"
    input_schema = "Tensor x"
    option_schema = "int ranks"
    results = 2

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        (x,), (ranks,) = inputs, options
        if not ranks:
            out = fresh(x, checks.result_type(x))
            _launch(backend, x, ranks, out=out)
            return (out,)
        if ranks == x.shape[-1]:
            out, order = fresh(x, checks.result_type(x)), fresh(x, order_type(ranks))
        else:
            order = x.new_empty((*x.shape[:-1], ranks), dtype=torch.int64)
            out = fresh(order, checks.result_type(x))
        _launch(backend, x, ranks, order=order, out=out)
        return out, order

    def add_gradient(
        self, backend: Backend | None, total: Tensor, grad: Tensor, saved: Tensors, options: Options
    ) -> None:
        x, (ranks,) = saved[0], options
        order = saved[1].contiguous() if ranks else None
        spare = fresh(grad) if ranks == x.shape[-1] else None
        _launch(backend, x, ranks, order=order, grad=grad.contiguous(), spare=spare, out=total)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return modules.features(inputs[0], options[0])


def _launch(backend: Backend | None, x: Tensor, ranks: int, **others: Tensor | None) -> None:
    if backend is not None and x.numel():
        width = x.shape[-1]
        backend.launch(
            "features",
            x.device,
            rows=x.numel() // width,
            width=width,
            ranks=ranks,
            x=x.contiguous(),
            **others,
        )


FEATURES = Features()
