"""Describes tensors of rows to the native kernels, as RowArgs in csrc/core/args.h."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import checks
from order_calib.runtime.op import Gradients, Options, Runner, Wanted, fresh

OPTION_SCHEMA = "int dim, bool square, bool softplus, bool bottom"
# One width for each design of the row kernels.
SAMPLE_WIDTHS = (2, 4, 7, 10, 100, 1000, 5000, 8193)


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
    if width <= 2**8:
        return torch.uint8
    return torch.uint16 if width <= 2**16 else torch.int32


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


def launch(backend: Runner, kernel: str, options: Options, **tensors: Any) -> None:
    """Runs a RowKernel on the views of RowArgs. Inputs may have any strides, and results none."""
    rows = tensors["x" if "x" in tensors else "grad"]
    if backend is None:
        return
    dim, square, softplus, bottom = options
    shape = rows.shape
    outer, width, inner = split_shape(shape, dim)
    m = tensors.get("m")
    backend.launch(
        "rows",
        rows.device,
        kernel=kernel,
        outer=outer,
        inner=inner,
        width=width,
        classes_last=dim == len(shape) - 1,
        shared_m=m is not None and m.numel() == width < rows.numel(),
        square=square,
        softplus=softplus,
        bottom=bottom,
        **views(shape, dim, tensors),
    )


def launch_dense(backend: Runner, kernel: str, x: Tensor, /, **fields: Any) -> None:
    """Runs any other kernel that takes contiguous rows with their classes last."""
    if backend is not None:
        width = x.shape[-1]
        rows = x.numel() // width
        backend.launch(kernel, x.device, rows=rows, width=width, x=x.contiguous(), **fields)


def launch_backward(
    backend: Runner,
    kernel: str,
    options: Options,
    wanted: Wanted,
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
    dim = options[0]
    partial = m.shape != x.shape and m.numel() != x.shape[dim]
    if want_m:
        grad_m = fresh(grad if partial else m)
    launch(backend, kernel, options, x=x, m=m, order=order, grad=grad, out=grad_x, grad_m=grad_m)
    if grad_m is not None and partial:
        grad_m = grad_m.sum_to_size(m.shape).to(m.dtype)
    return grad_x, grad_m
