from torch import Tensor

from order_calib import reference
from order_calib.ops import rows
from order_calib.runtime import checks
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
)


def cumsum_unsort(
    values: Tensor,
    indices: Tensor,
    m: Tensor,
    *,
    dim: int = -1,
    gate: checks.Gate = "abs",
    activation: str | None = None,
    anchor: str = "top",
) -> Tensor:
    """The second half of `order_preserving`, for an `m` that depends on the sorted row.

    `values` and `indices` are the results of `sort`. An index out of range makes its row NaN.

    >>> import torch, order_calib as oc
    >>> values, indices = oc.sort(torch.tensor([1.0, 4.0, 2.0]))
    >>> cumsum_unsort(values, indices, m=values)
    tensor([-9.,  1., -7.])
    """
    if callable(gate):
        return reference.cumsum_unsort(
            values, indices, m, dim=dim, gate=gate, activation=activation, anchor=anchor
        )
    dim = checks.check_rows("values", values, dim)
    checks.check_indices(values, indices)
    checks.check_formula(gate, activation, anchor)
    inputs = values, indices, checks.prepare_m("values", values, m, dim)
    return dispatch(CUMSUM_UNSORT, inputs, rows.pack_options(dim, gate, activation, anchor))[0]


class CumsumUnsort(Op):
    name = "cumsum_unsort"
    input_schema = "Tensor values, Tensor indices, Tensor m"
    option_schema = rows.OPTION_SCHEMA

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        values, indices, m = inputs
        out = fresh(values, checks.result_type(values))
        rows.launch(backend, "cumsum_unsort", options, x=values, m=m, order=indices, out=out)
        return (out,)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        values, indices, m = saved
        want_values, _, want_m = wanted
        kernel = "cumsum_unsort_backward"
        grad_values, grad_m = rows.launch_backward(
            backend, kernel, options, (want_values, want_m), grad=grad, x=values, m=m, order=indices
        )
        return grad_values, None, grad_m

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        return (reference.cumsum_unsort(*inputs, **rows.unpack_options(options)),)

    def samples(self, draw: Draw) -> Samples:
        for width in rows.SAMPLE_WIDTHS:
            yield (*reference.sort(draw(3, width)), draw(3, width)), rows.pack_options(1)


CUMSUM_UNSORT = register(CumsumUnsort())
