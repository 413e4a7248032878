import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.ops.rows import split_shape
from order_calib.reference import serving
from order_calib.reference.rank_slopes import CLASS_WEIGHTS, Sizes
from order_calib.reference.weak_order import MASK_LEVEL
from order_calib.runtime import checks
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Options, ServingOp, Tensors, dispatch, fresh

RESHAPED = "The calibrator's tensors no longer have the shapes that it was built with."
# The widest row that a CUDA block sorts. Past it a fit takes a head, unless the row is float64.
_BLOCK_BYTES = 16384
# With more classes than this, a fit gives its class stage no matrix, and CUDA stages none.
MAX_MIXED = 256
# The inputs that may be None. Those from `_FIRST_MAP` on correct the map's results.
_OPTIONAL, _FIRST_MAP = ("class_weights", "log_softness", "bias", "diagonal", "mixing", "shift"), 4


class Reading(NamedTuple):
    """What a calibrator is given, and what it is asked for."""

    probabilities: bool
    mask_doublings: int
    as_probabilities: bool

    def mask_level(self, x: Tensor) -> float:
        """The minimum of float16 is a mask at any level."""
        return MASK_LEVEL if x.dtype is torch.float16 else MASK_LEVEL * 2.0**self.mask_doublings

    def options(self, x: Tensor) -> tuple[bool, float, bool]:
        return self.probabilities, self.mask_level(x), self.as_probabilities


LOGITS = Reading(False, 0, False)


def serve_rows(
    x: Tensor, tensors: Sequence[Any], sizes: Sizes, head: int | None, dim: int, reading: Reading
) -> Tensor:
    """Runs `maps.RankSlopes` on checked rows along `dim`. `ServeRows` names the tensors."""
    checks.check_same_device("the module", tensors[1], "its input", x)
    if head and dim != x.ndim - 1:
        out = serve_rows(x.movedim(dim, -1), tensors, sizes, head, x.ndim - 1, reading)
        return out.movedim(-1, dim).contiguous()
    return dispatch(SERVE_ROWS, (x, *tensors), (dim, head or 0, *sizes, *reading.options(x)))[0]


def in_type(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Dense and in that type. Asking first saves a microsecond."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


class ServeRows(ServingOp):
    name = "serve_rows"
    input_schema = "Tensor x, Tensor knots, Tensor weights, Tensor? " + ", Tensor? ".join(_OPTIONAL)
    option_schema = (
        "int dim, int head, int segments, int row_ramps, int gap_ramps, int class_gaps, "
        "bool probabilities, float mask_level, bool as_probabilities"
    )

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, dtype = inputs[0].contiguous(), checks.result_type(inputs[0])
        out = torch.empty_like(x) if x.dtype is dtype else torch.empty_like(x, dtype=dtype)
        if backend is None or not x.numel():
            return (out,)
        if not backend.name.startswith("cpu"):
            (dim, head), mixing = options[:2], inputs[-2]
            too_wide = not head and x.shape[dim] * dtype.itemsize > _BLOCK_BYTES
            if too_wide or (mixing is not None and x.shape[dim] > MAX_MIXED):
                return self.reference(inputs, options)
        _launch(backend, "serve_rows", x, inputs, options, {"out": out})
        return (out,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        """The CPU has a kernel for the scores' gradient, which is all that a frozen map needs."""
        x, head = saved[0], options[1]
        if (
            head
            or any(wanted[1:])
            or not (backend and backend.name.startswith("cpu") and x.numel())
        ):
            return self.reference_backward(grad, saved, options, wanted)
        first: Any = [*saved[:_FIRST_MAP], *[None] * (len(saved) - _FIRST_MAP)]
        if options[-1] or any(t is not None for t in saved[_FIRST_MAP:]):
            logits = self.forward(backend, first, (*options[:-1], False), False)[0]
            with torch.enable_grad():
                out = _finished(logits.requires_grad_().movedim(options[0], -1), saved, options)
            (grad,) = torch.autograd.grad(out, logits, grad)
        fields = {"grad": in_type(checks.result_type(x), grad), "out": fresh(x)}
        _launch(backend, "serve_rows_backward", x.contiguous(), first, options, fields)
        return fields["out"], *[None] * (len(wanted) - 1)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, knots, weights, own = inputs[:_FIRST_MAP]
        dim, head, *sizes, probabilities, level, _ = options
        logits = serving.serve_rows(
            x.movedim(dim, -1),
            knots,
            weights,
            own,
            Sizes(*sizes),
            head or None,
            probabilities,
            level,
        )
        return (_finished(logits, inputs, options),)


def _finished(logits: Tensor, inputs: Tensors, options: Options) -> Tensor:
    """From the first map's logits, with the classes last, to the op's result."""
    out, dim, as_probabilities = (
        serving.corrected(logits, inputs[_FIRST_MAP:]),
        options[0],
        options[-1],
    )
    return (out.softmax(-1) if as_probabilities else out).movedim(-1, dim).contiguous()


def _launch(
    backend: Backend, name: str, x: Tensor, inputs: Tensors, options: Options, fields: Any
) -> None:
    dim, head, segments, row_ramps, gap_ramps, class_gaps, probabilities, level, softmax = options
    knots, weights, dtype = inputs[1], inputs[2], checks.result_type(x)
    outer, width, inner = split_shape(x.shape, dim)
    # The kernels trust these sizes, and a caller may have replaced a tensor.
    fits = (knots.dtype, knots.numel(), weights.numel()) == _layout(segments, row_ramps, gap_ramps)
    counts = width * CLASS_WEIGHTS, 1, width, width, width * width, width
    for field, count, tensor in zip(_OPTIONAL, counts, inputs[3:], strict=True):
        if tensor is not None:
            fits, fields[field] = fits and tensor.numel() == count, in_type(dtype, tensor)
    if not (fits and class_gaps < (head or width) <= width):
        raise ValueError(RESHAPED)
    backend.launch(
        name,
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
        as_probabilities=softmax,
        mask_level=level,
        x=x,
        knots=knots.contiguous(),
        weights=in_type(dtype, weights),
        **fields,
    )


@functools.cache
def _layout(segments: int, row_ramps: int, gap_ramps: int) -> tuple[torch.dtype, int, int]:
    return torch.int64, segments + 1 + row_ramps, Sizes(segments, row_ramps, gap_ramps, 0).weights()


SERVE_ROWS = ServeRows()
