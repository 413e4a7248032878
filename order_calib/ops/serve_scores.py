from torch import Tensor

from order_calib import checks
from order_calib.ops.serve_rows import Reading
from order_calib.reference import curve


def serve_scores(
    z: Tensor, knots: Tensor, log_slopes: Tensor, offsets: Tensor, dim: int | None, reading: Reading
) -> Tensor:
    """Runs `maps.Curves`, whose attributes the tensors are, on checked scores."""
    checks.check_same_device("the module", log_slopes, "its input", z)
    z = (z[..., None] if dim is None else z.movedim(dim, -1)).to(checks.result_type(z))
    z = curve.log_odds(z) if reading.probabilities else z
    knots, log_slopes, offsets = (t.to(z.dtype) for t in (knots, log_slopes, offsets))
    out = curve.curve(z, knots, log_slopes, offsets, reading.mask_level)
    out = out.sigmoid() if reading.as_probabilities else out
    return (out[..., 0] if dim is None else out.movedim(-1, dim)).contiguous()
