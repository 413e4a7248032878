import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.ops.rows import SAMPLE_WIDTHS, split_shape
from order_calib.reference import serving
from order_calib.reference.rank_slopes import CLASS_WEIGHTS, Sizes
from order_calib.reference.weak_order import MASK_LEVEL
from order_calib.runtime import checks
from order_calib.runtime.backends import ask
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
    fresh_gradients,
    in_type,
)

RESHAPED = "The calibrator's tensors no longer have the shapes that it was built with."
# With more classes than this, a fit gives its class stage no matrix. CUDA has no kernel for one.
MAX_MIXED = 256
# The inputs that may be None. All but the first correct the map's results.
_OPTIONAL = "class_weights", "log_softness", "bias", "diagonal", "mixing", "shift"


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
    x: Tensor, tensors: Tensors, sizes: Sizes, head: int | None, dim: int, reading: Reading
) -> Tensor:
    """Runs `maps.RankSlopes` on checked rows along `dim`. `ServeRows` names the tensors."""
    checks.check_same_device("the module", tensors[1], "its input", x)
    if head and dim != x.ndim - 1:
        out = serve_rows(x.movedim(dim, -1), tensors, sizes, head, x.ndim - 1, reading)
        return out.movedim(-1, dim).contiguous()
    return dispatch(SERVE_ROWS, (x, *tensors), (dim, head or 0, *sizes, *reading.options(x)))[0]


class ServeRows(Op):
    name = "serve_rows"
    input_schema = "Tensor x, Tensor knots, Tensor weights, Tensor? " + ", Tensor? ".join(_OPTIONAL)
    option_schema = (
        "int dim, int head, int segments, int row_ramps, int gap_ramps, int class_gaps, "
        "bool probabilities, float mask_level, bool as_probabilities"
    )

    def supports(self, inputs: Tensors, options: Options) -> bool:
        return _ask("serves_rows", inputs, options)

    def supports_backward(self, saved: Tensors, options: Options, wanted: Wanted) -> bool:
        """The kernel gives the scores' gradient from the logits', with no class stage between."""
        *_, bias, _diagonal, _mixing, _shift = saved
        as_probabilities = options[-1]
        if any(wanted[1:]) or as_probabilities or bias is not None:
            return False
        return _ask("differentiates_rows", saved, options)

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x = inputs[0].contiguous()
        out = fresh(x, checks.result_type(x))
        _launch(backend, "serve_rows", inputs, options, {"x": x, "out": out})
        return (out,)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x = saved[0]
        grads = fresh_gradients(saved, wanted)
        fields = {
            "x": x.contiguous(),
            "grad": in_type(checks.result_type(x), grad),
            "out": grads[0],
        }
        _launch(backend, "serve_rows_backward", saved, options, fields)
        return grads

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, knots, weights, class_weights, *correction = inputs
        dim, head, *sizes, probabilities, level, as_probabilities = options
        logits = serving.serve_rows(
            x.movedim(dim, -1),
            knots,
            weights,
            class_weights,
            Sizes(*sizes),
            head or None,
            probabilities,
            level,
        )
        out = serving.corrected(logits, correction)
        if as_probabilities:
            out = out.softmax(-1)
        return (out.movedim(-1, dim).contiguous(),)

    def samples(self, draw: Draw) -> Samples:
        def frozen(*shape: int) -> Tensor:
            return draw(*shape).detach().abs() / 4

        sizes = Sizes(1, 2, 2, 1)
        weights = frozen(sizes.weights())
        knots = torch.tensor([0, 1, 1, 1], device=weights.device)
        for width in SAMPLE_WIDTHS:
            inputs = draw(3, width), knots, weights, frozen(width, CLASS_WEIGHTS), *[None] * 5
            yield inputs, (1, 0, *sizes, False, MASK_LEVEL, False)
        # A head, a class stage and a shift.
        stage = frozen(1), frozen(40), frozen(40), frozen(40, 40), frozen(1, 40)
        yield (frozen(3, 40), knots, weights, None, *stage), (1, 8, *sizes, True, MASK_LEVEL, True)


def _ask(question: str, inputs: Tensors, options: Options) -> bool:
    x, *_, mixing, _shift = inputs
    dim, head, segments = options[:3]
    return bool(
        ask(
            x.device,
            question,
            width=operator.index(x.shape[dim]),
            head=head,
            segments=segments,
            mixes=mixing is not None,
            dtype=x.dtype,
        )
    )


def _launch(
    backend: Runner, kernel: str, inputs: Tensors, options: Options, fields: dict[str, Any]
) -> None:
    if backend is None:
        return
    x, knots, weights, *optional = inputs
    dim, head, segments, row_ramps, gap_ramps, class_gaps, probabilities, level, softmax = options
    dtype = checks.result_type(x)
    outer, width, inner = split_shape(x.shape, dim)
    # The kernels trust these sizes, and a caller may have replaced a tensor.
    fits = (knots.dtype, knots.numel(), weights.numel()) == _layout(segments, row_ramps, gap_ramps)
    counts = width * CLASS_WEIGHTS, 1, width, width, width * width, width
    for place, tensor in enumerate(optional):
        if tensor is not None:
            fits &= tensor.numel() == counts[place]
            fields[_OPTIONAL[place]] = in_type(dtype, tensor)
    if not (fits and class_gaps < (head or width) <= width):
        raise ValueError(RESHAPED)
    backend.launch(
        kernel,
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
        knots=knots.contiguous(),
        weights=in_type(dtype, weights),
        **fields,
    )


@functools.cache
def _layout(segments: int, row_ramps: int, gap_ramps: int) -> tuple[torch.dtype, int, int]:
    return torch.int64, segments + 1 + row_ramps, Sizes(segments, row_ramps, gap_ramps, 0).weights()


SERVE_ROWS = register(ServeRows())
