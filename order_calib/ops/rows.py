"""Describes tensors of rows to the native kernels, as RowArgs in csrc/core/args.h."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from order_calib import checks
from order_calib.backends import DTYPE_CODES, Backend
from order_calib.ops.dispatch import Gradients, Options, fresh

# The order matches RowKernel in csrc/core/args.h.
SORT, SORT_BACKWARD, CUMSUM_UNSORT, CUMSUM_UNSORT_BACKWARD, FUSED, FUSED_BACKWARD = range(6)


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


@functools.lru_cache(maxsize=256)
def split_shape(shape: torch.Size, dim: int) -> tuple[int, int, int]:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def launch(
    backend: Backend | None,
    kernel: int,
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
    if backend is None or rows is None:
        return
    shape, dim = rows.shape, options[0]
    outer, width, inner = split_shape(shape, dim)
    count = outer * width * inner
    if not count:
        return
    if kernel == FUSED_BACKWARD and order is not None:
        order = order.contiguous()

    views: list[tuple[int, ...] | None] = []
    copies = []
    for t in (x, m, order, grad, out, grad_m):
        if t is None:
            views.append(None)
        elif t.is_contiguous() and t.numel() == count:
            views.append((t.data_ptr(), DTYPE_CODES[t.dtype], width * inner, inner, 1))
        else:
            # This copies only if the axes on one side of dim cannot be walked with a single stride.
            copies.append(t.expand(shape).reshape(outer, width, inner))
            views.append((copies[-1].data_ptr(), DTYPE_CODES[t.dtype], *copies[-1].stride()))
    last, shared_m = dim == len(shape) - 1, m is not None and m.numel() == width < count
    backend.launch(
        "rows", rows.device, kernel, outer, inner, width, last, shared_m, options[1:], *views
    )


def launch_backward(
    backend: Backend | None,
    kernel: int,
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
    grad_x = fresh(x) if want_x else None
    grad_m = None
    # The kernels sum over all rows or none. Any other broadcast is summed here.
    partial = m.shape != x.shape and (m.numel() != x.shape[options[0]] or x.numel() == 0)
    if want_m:
        grad_m = fresh(grad if partial else m)
    launch(backend, kernel, options, x=x, m=m, order=order, grad=grad, out=grad_x, grad_m=grad_m)
    if grad_m is not None and partial:
        grad_m = grad_m.sum_to_size(m.shape).to(m.dtype)
    return grad_x, grad_m
