import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from order_calib.maps.built import built
from order_calib.nn.served import KernelMap, Map
from order_calib.ops.serve_rows import Reading, serve_rows
from order_calib.reference.rank_slopes import CLASS_WEIGHTS, Sizes, Weights
from order_calib.runtime import checks, torch_private

MAX_SEGMENTS = 64
MAX_RAMPS = 64
# Up to this width, temperature scaling is served fastest with a sort.
_WORTH_SORTING = 128


class RankSlopes(KernelMap):
    """The default map for three or more classes. reference/rank_slopes.py gives its formula.

    It keeps strict order whatever its weights, and ignores the level of a row.

    Attributes:
        knots: The rank of each knot, and then the knot that each row ramp reads.
        weights: The fields of `Weights`, one after the other.
        class_weights: A row for each class, or None if the map treats all classes alike.
    """

    knots: Tensor
    class_weights: Tensor | None

    def __init__(self, num_classes: int, head: int | None, sizes: Sizes, by_class: bool) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 2, checks.MAX_CLASSES)
        if head is not None:
            checks.check_count("head", head, 1, min(checks.MAX_HEAD, num_classes - 1))
        sizes = Sizes(*sizes)
        checks.check_count("segments", sizes.segments, 1, MAX_SEGMENTS)
        checks.check_count("row_ramps", sizes.row_ramps, 0, MAX_RAMPS)
        checks.check_count("gap_ramps", sizes.gap_ramps, 0, MAX_RAMPS)
        checks.check_count(
            "class_gaps", sizes.class_gaps, 0, min(sizes.segments, (head or num_classes) - 1)
        )
        self.num_classes = num_classes
        self.head = head
        self.sizes = sizes
        self.by_class = by_class
        self.register_buffer(
            "knots", torch.zeros(sizes.segments + 1 + sizes.row_ramps, dtype=torch.int64)
        )
        self.weights = nn.Parameter(torch.zeros(sizes.weights()))
        own = nn.Parameter(torch.zeros(num_classes, CLASS_WEIGHTS)) if by_class else None
        self.register_parameter("class_weights", own)

    def run(
        self,
        x: Tensor,
        dim: int | None,
        reading: Reading,
        shift: Tensor | None,
        stage: Sequence[Tensor | None] = (None,) * 4,
    ) -> Tensor:
        if dim is None:
            return Map.serve(self, x, dim, reading, shift)
        tensors = *torch_private.members(self, ("knots", "weights", "class_weights")), *stage, shift
        return serve_rows(x, tensors, self.sizes, self.head, dim, reading)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, head={self.head}, by_class={self.by_class}"


def tempering(num_classes: int, slope: float) -> RankSlopes:
    """Temperature scaling, in weak order where that is faster."""
    return strict_tempering(num_classes, slope, None if num_classes <= _WORTH_SORTING else 1)


def strict_tempering(num_classes: int, slope: float, head: int | None) -> RankSlopes:
    """It has one segment, and nothing that bends it."""
    sizes = Sizes(1, 0, 0, 0)
    weights = torch.zeros(sizes.weights(), dtype=torch.float32)
    Weights.unpack(weights, sizes).log_slope.fill_(math.log(slope))
    Weights.unpack(weights, sizes).leak.fill_(1)
    tensors = {"knots": torch.arange(2).clamp(max=(head or 2) - 1), "weights": weights}
    return built(lambda: RankSlopes(num_classes, head, sizes, False), tensors)
