"""Describes tensors of rows to the native kernels, as RowArgs in csrc/core/args.h."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from order_calib import checks
from order_calib.backends import DTYPE_CODES, Backend
from order_calib.ops.dispatch import Gradients, Options


class Kernel(enum.IntEnum):
    SORT = 0
    SORT_BACKWARD = 1
    CUMSUM_UNSORT = 2
    CUMSUM_UNSORT_BACKWARD = 3
    ORDER_PRESERVING = 4
    ORDER_PRESERVING_BACKWARD = 5


def pack_options(dim: int, gate: checks.Gate, activation: str | None, anchor: str) -> Options:
    return dim, int(gate == "square"), int(activation == "softplus"), int(anchor == "bottom")


def unpack_options(options: Options) -> dict[str, Any]:
    dim, square, softplus, bottom = options
    return {
        "dim": dim,
        "gate": "square" if square else "abs",
        "activation": "softplus" if softplus else None,
        "anchor": "bottom" if bottom else "top",
    }


def launch(
    backend: Backend | None,
    kernel: Kernel,
    options: Options,
    *,
    x: Tensor | None = None,
    m: Tensor | None = None,
    order: Tensor | None = None,
    grad: Tensor | None = None,
    out: Tensor | None = None,
    grad_m: Tensor | None = None,
) -> None:
    """Runs a row kernel. Results must be contiguous; inputs may have any strides."""
    rows = x if x is not None else grad
    assert rows is not None
    if backend is None or rows.numel() == 0:
        return
    dim, *formula = options
    shape = rows.shape
    outer, width, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    shared_m = m is not None and m.numel() == width
    copies = []

    def describe(t: Tensor | None) -> tuple[int, ...] | None:
        if t is None:
            return None
        if t.shape == shape and t.is_contiguous():
            return t.data_ptr(), DTYPE_CODES[t.dtype], width * inner, inner, 1
        # This copies only if the axes on one side of dim cannot be walked with a single stride.
        t = t.expand(shape).reshape(outer, width, inner)
        copies.append(t)
        return t.data_ptr(), DTYPE_CODES[t.dtype], *t.stride()

    if order is not None and order.dtype != torch.int64:
        order = order.contiguous()
    backend.launch(
        "rows",
        rows.device,
        *(kernel, outer, inner, width, dim == len(shape) - 1, shared_m, formula),
        *map(describe, (x, m, order, grad, out, grad_m)),
    )


def launch_backward(
    backend: Backend | None,
    kernel: Kernel,
    options: Options,
    wanted: Sequence[bool],
    *,
    grad: Tensor,
    x: Tensor,
    m: Tensor,
    order: Tensor,
) -> Gradients:
    """Runs a kernel that gives the gradients for `x` and `m`."""
    want_x, want_m = wanted
    grad_x = x.new_empty(x.shape) if want_x else None
    grad_m = None
    # The kernels sum over all rows or none. Any other broadcast is summed here.
    partial = m.shape != x.shape and (m.numel() != x.shape[options[0]] or x.numel() == 0)
    if want_m:
        grad_m = grad.new_empty(x.shape) if partial else m.new_empty(m.shape)
    launch(backend, kernel, options, x=x, m=m, order=order, grad=grad, out=grad_x, grad_m=grad_m)
    if grad_m is not None and partial:
        grad_m = grad_m.sum_to_size(m.shape).to(m.dtype)
    return grad_x, grad_m
