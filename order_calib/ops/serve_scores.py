from torch import Tensor

from order_calib.ops.rows import split_shape
from order_calib.ops.serve_rows import RESHAPED, Reading
from order_calib.reference import curve
from order_calib.reference.weak_order import MASK_LEVEL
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
    in_type,
    spread,
)

# As kMaxPieces in csrc/core/curve.h.
MAX_KNOTS = 127


def serve_scores(
    z: Tensor, curves: Tensors, shift: Tensor | None, dim: int | None, reading: Reading
) -> Tensor:
    """Runs `maps.Curves`, whose knots, log-slopes and offsets `curves` are, on checked scores.

    `dim` is the axis of labels or of two classes, or None if there is one label and no such axis.
    """
    checks.check_same_device("the module", curves[1], "its input", z)
    return dispatch(SERVE_SCORES, (z, *curves, shift), (dim, *reading.options(z)))[0]


class ServeScores(Op):
    name = "serve_scores"
    input_schema = "Tensor z, Tensor knots, Tensor log_slopes, Tensor offsets, Tensor? shift"
    option_schema = "int? dim, bool probabilities, float mask_level, bool as_probabilities"

    def supports_backward(self, saved: Tensors, options: Options, wanted: Wanted) -> bool:
        """The kernel gives the scores' gradient from the logits'."""
        as_probabilities = options[-1]
        return not (any(wanted[1:]) or as_probabilities)

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        return (_run(backend, inputs, options, None),)

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        return spread([_run(backend, saved, options, grad.contiguous())], wanted)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        *tensors, shift = inputs
        dim, probabilities, level, as_probabilities = options
        dtype = checks.result_type(inputs[0])
        z, knots, log_slopes, offsets = (t.to(dtype) for t in tensors)
        if shift is not None:
            offsets = offsets + (shift[:, 1] - shift[:, 0]).to(dtype)
        z = z[..., None] if dim is None else z.movedim(dim, -1)
        curves = knots, log_slopes, offsets
        if z.shape[-1] != len(offsets):
            out = curve.two_columns(z, curves, probabilities, level)
            out = out.softmax(-1) if as_probabilities else out
        else:
            out = curve.curve(curve.log_odds(z) if probabilities else z, *curves, level)
            out = out.sigmoid() if as_probabilities else out
        return ((out[..., 0] if dim is None else out.movedim(-1, dim)).contiguous(),)

    def samples(self, draw: Draw) -> Samples:
        # Two classes, a few labels, and more slopes than a GPU stages.
        for columns, labels in [(2, 1), (10, 10), (600, 600)]:
            curves = draw(3).sort().values, draw(labels, 4), draw(labels)
            yield (
                (draw(5, columns), *map(Tensor.detach, curves), None),
                (1, False, MASK_LEVEL, False),
            )


def _run(backend: Runner, inputs: Tensors, options: Options, grad: Tensor | None) -> Tensor:
    """The results, or with `grad` the gradient for the scores."""
    z, knots, log_slopes, offsets, shift = inputs
    dim, probabilities, mask_level, as_probabilities = options
    dtype = checks.result_type(z)
    out = fresh(z, dtype)
    if backend is None:
        return out
    outer, columns, inner = (z.numel(), 1, 1) if dim is None else split_shape(z.shape, dim)
    labels = offsets.numel()
    pieces = knots.numel() + 1
    paired = (labels, columns) == (1, 2)
    # The kernels trust these sizes, and a caller may have replaced a tensor.
    if (
        log_slopes.numel() != labels * pieces
        or not (paired or labels == columns)
        or not (shift is None or shift.numel() == 2 * labels)
        or pieces > MAX_KNOTS + 1
    ):
        raise ValueError(RESHAPED)
    backend.launch(
        "serve_scores",
        z.device,
        outer=outer,
        inner=inner,
        labels=labels,
        pieces=pieces,
        paired=paired,
        probabilities=probabilities,
        as_probabilities=as_probabilities,
        mask_level=mask_level,
        x=z.contiguous(),
        knots=in_type(dtype, knots) if pieces > 1 else None,
        log_slopes=in_type(dtype, log_slopes),
        offsets=in_type(dtype, offsets),
        shift=None if shift is None else in_type(dtype, shift),
        grad=grad,
        out=out,
    )
    return out


SERVE_SCORES = register(ServeScores())
