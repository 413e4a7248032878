from typing import NamedTuple

from torch import Tensor

from order_calib import checks
from order_calib.reference import serving
from order_calib.reference.rank_slopes import Sizes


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
    out = serving.serve_rows(
        x.movedim(dim, -1), knots, weights, class_weights, sizes, head, *reading[:2]
    )
    out = out.softmax(-1) if reading.as_probabilities else out
    return out.movedim(-1, dim).contiguous()
