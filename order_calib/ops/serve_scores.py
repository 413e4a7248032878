from torch import Tensor

from order_calib.ops.rows import split_shape
from order_calib.ops.serve_rows import RESHAPED, Reading, in_type
from order_calib.reference import curve
from order_calib.runtime import checks
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Options, ServingOp, Tensors, dispatch, fresh

# As kMaxPieces in csrc/core/curve.h.
MAX_KNOTS = 127


def serve_scores(
    z: Tensor, curves: Tensors, shift: Tensor | None, dim: int | None, reading: Reading
) -> Tensor:
    """Runs `maps.Curves`, whose knots, log-slopes and offsets `curves` are, on checked scores.

    `dim` is the axis of labels or of two classes, or None if there is one label and no such axis.
    """
    checks.check_same_device("the module", curves[1], "its input", z)
    return dispatch(SERVE_SCORES, (z, *curves, shift), (dim, *reading.options(z)))[0]  # type: ignore[arg-type]


class ServeScores(ServingOp):
    name = "serve_scores"
    input_schema = "Tensor z, Tensor knots, Tensor log_slopes, Tensor offsets, Tensor? shift"
    option_schema = "int? dim, bool probabilities, float mask_level, bool as_probabilities"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        z, knots, log_slopes, offsets, shift = inputs
        dim, probabilities, mask_level, as_probabilities = options
        out = fresh(z, dtype := checks.result_type(z))
        if backend is None or not z.numel():
            return (out,)
        outer, columns, inner = (z.numel(), 1, 1) if dim is None else split_shape(z.shape, dim)
        labels, pieces = offsets.numel(), knots.numel() + 1
        # The kernels trust these sizes, and a caller may have replaced a tensor.
        if (
            log_slopes.numel() != labels * pieces
            or (labels != columns and (labels, columns) != (1, 2))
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
            paired=labels != columns,
            probabilities=probabilities,
            as_probabilities=as_probabilities,
            mask_level=mask_level,
            x=z.contiguous(),
            knots=in_type(dtype, knots) if pieces > 1 else None,
            log_slopes=in_type(dtype, log_slopes),
            offsets=in_type(dtype, offsets),
            shift=None if shift is None else in_type(dtype, shift),
            out=out,
        )
        return (out,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        dim, probabilities, level, as_probabilities = options
        z, knots, log_slopes, offsets = (t.to(checks.result_type(inputs[0])) for t in inputs[:-1])
        if (shift := inputs[-1]) is not None:
            offsets = offsets + (shift[:, 1] - shift[:, 0]).to(z.dtype)
        z, curves = (
            z[..., None] if dim is None else z.movedim(dim, -1),
            (knots, log_slopes, offsets),
        )
        if z.shape[-1] != len(offsets):
            out = curve.two_columns(z, curves, probabilities, level)
            out = out.softmax(-1) if as_probabilities else out
        else:
            out = curve.curve(curve.log_odds(z) if probabilities else z, *curves, level)
            out = out.sigmoid() if as_probabilities else out
        return ((out[..., 0] if dim is None else out.movedim(-1, dim)).contiguous(),)


SERVE_SCORES = ServeScores()
