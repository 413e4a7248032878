"""Describes tensors of rows to the native kernels, as RowArgs in csrc/core/args.h."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import checks
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Options, fresh

OPTION_SCHEMA = "int dim, bool square, bool softplus, bool bottom"


def pack_options(
    dim: int, gate: checks.Gate = "abs", activation: str | None = None, anchor: str = "top"
) -> Options:
    return dim, gate == "square", activation == "softplus", anchor == "bottom"


def unpack_options(options: Options) -> dict[str, Any]:
    dim, square, softplus, bottom = options
    return {
        "dim": dim,
        "gate": "square" if square else "abs",
        "activation": "softplus" if softplus else None,
        "anchor": "bottom" if bottom else "top",
    }


def order_type(width: int) -> torch.dtype:
    """The narrowest type that holds any class."""
    return torch.uint8 if width <= 2**8 else torch.uint16 if width <= 2**16 else torch.int32


@functools.lru_cache(maxsize=256)
def split_shape(shape: torch.Size, dim: int) -> tuple[int, int, int]:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def views(shape: torch.Size, dim: int, tensors: dict[str, Tensor | None]) -> dict[str, Any]:
    """Each tensor that is there, broadcast to `shape`, as a View."""
    outer, width, inner = split_shape(shape, dim)
    found: dict[str, Any] = {}
    for name, t in tensors.items():
        if t is None:
            continue
        if t.is_contiguous() and t.numel() == outer * width * inner:
            found[name] = t, width * inner, inner, 1
        else:
            # This copies only if the axes on one side of dim cannot be walked with a single stride.
            flat = t.expand(shape).reshape(outer, width, inner)
            found[name] = flat, *flat.stride()
    return found


def launch(
    backend: Backend | None, kernel: str, options: Options, **tensors: Tensor | None
) -> None:
    """Runs a RowKernel on the views of RowArgs. Inputs may have any strides, and results none."""
    rows = tensors["x" if "x" in tensors else "grad"]
    if backend is None or rows is None:
        return
    shape, (dim, square, softplus, bottom) = rows.shape, options
    outer, width, inner = split_shape(shape, dim)
    count = outer * width * inner
    if not count:
        return
    m = tensors.get("m")
    backend.launch(
        "rows",
        rows.device,
        kernel=kernel,
        outer=outer,
        inner=inner,
        width=width,
        classes_last=dim == len(shape) - 1,
        shared_m=m is not None and m.numel() == width < count,
        square=square,
        softplus=softplus,
        bottom=bottom,
        **views(shape, dim, tensors),
    )


def launch_backward(
    backend: Backend | None,
    kernel: str,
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
