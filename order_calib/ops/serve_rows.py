import functools
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib import checks
from order_calib.backends import Backend
from order_calib.ops.dispatch import Options, ServingOp, Tensors, dispatch
from order_calib.ops.rows import split_shape
from order_calib.reference import serving
from order_calib.reference.rank_slopes import CLASS_WEIGHTS, Sizes

RESHAPED = "The calibrator's tensors no longer have the shapes that it was built with."
# The widest row that a CUDA block sorts. Past it a fit takes a head, unless the row is float64.
_BLOCK_BYTES = 16384


class Reading(NamedTuple):
    """What a calibrator is given, and what it is asked for."""

    probabilities: bool
    mask_level: float
    as_probabilities: bool


def serve_rows(
    x: Tensor,
    knots: Tensor,
    weights: Tensor,
    class_weights: Tensor | None,
    sizes: Sizes,
    head: int | None,
    dim: int,
    reading: Reading,
) -> Tensor:
    """Runs `maps.RankSlopes`, whose attributes the tensors are, on checked rows along `dim`."""
    checks.check_same_device("the module", weights, "its input", x)
    if head and dim != x.ndim - 1:
        rows = x.movedim(dim, -1)
        out = serve_rows(rows, knots, weights, class_weights, sizes, head, x.ndim - 1, reading)
        return out.movedim(-1, dim).contiguous()
    inputs = x, knots, weights, class_weights
    return dispatch(SERVE_ROWS, inputs, (dim, head or 0, *sizes, *reading))[0]  # type: ignore[arg-type]


def in_type(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Dense and in that type. Asking first saves a microsecond."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


class ServeRows(ServingOp):
    name = "serve_rows"
    input_schema = "Tensor x, Tensor knots, Tensor weights, Tensor? class_weights"
    option_schema = (
        "int dim, int head, int segments, int row_ramps, int gap_ramps, int class_gaps, "
        "bool probabilities, float mask_level, bool as_probabilities"
    )

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, knots, weights, class_weights = inputs
        (
            dim,
            head,
            segments,
            row_ramps,
            gap_ramps,
            class_gaps,
            probabilities,
            mask_level,
            as_probabilities,
        ) = options
        x, dtype = x.contiguous(), checks.result_type(x)
        out = torch.empty_like(x) if x.dtype is dtype else torch.empty_like(x, dtype=dtype)
        if backend is None or not x.numel():
            return (out,)
        outer, width, inner = split_shape(x.shape, dim)
        # The kernels trust these sizes, and a caller may have replaced a tensor.
        if (
            (knots.dtype, knots.numel(), weights.numel()) != _layout(segments, row_ramps, gap_ramps)
            or not (class_weights is None or class_weights.numel() == width * CLASS_WEIGHTS)
            or not class_gaps < (head or width) <= width
        ):
            raise ValueError(RESHAPED)
        if not (head or backend.name.startswith("cpu")) and width * dtype.itemsize > _BLOCK_BYTES:
            return self.reference(inputs, options)
        backend.launch(
            "serve_rows",
            x.device,
            outer=outer,
            inner=inner,
            width=width,
            head=head,
            classes_last=dim == x.ndim - 1,
            segments=segments,
            row_ramps=row_ramps,
            gap_ramps=gap_ramps,
            class_gaps=class_gaps,
            probabilities=probabilities,
            as_probabilities=as_probabilities,
            mask_level=mask_level,
            x=x,
            knots=knots.contiguous(),
            weights=in_type(dtype, weights),
            class_weights=None if class_weights is None else in_type(dtype, class_weights),
            out=out,
        )
        return (out,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, knots, weights, class_weights = inputs
        dim, head, *sizes, probabilities, mask_level, as_probabilities = options
        out = serving.serve_rows(
            x.movedim(dim, -1),
            knots,
            weights,
            class_weights,
            Sizes(*sizes),
            head or None,
            probabilities,
            mask_level,
        )
        return ((out.softmax(-1) if as_probabilities else out).movedim(-1, dim).contiguous(),)


@functools.cache
def _layout(segments: int, row_ramps: int, gap_ramps: int) -> tuple[torch.dtype, int, int]:
    return torch.int64, segments + 1 + row_ramps, Sizes(segments, row_ramps, gap_ramps, 0).weights()


SERVE_ROWS = ServeRows()
