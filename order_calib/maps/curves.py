import math

import torch
from torch import Tensor, nn

from order_calib.nn.served import KernelMap
from order_calib.ops.serve_rows import Reading
from order_calib.ops.serve_scores import MAX_KNOTS, serve_scores
from order_calib.runtime import checks, torch_private


class Curves(KernelMap):
    """The default map for one score a row, and for each label of a multi-label row.

    Each label has a piecewise linear curve that never falls, whatever its weights.

    Attributes:
        knots: Where the pieces meet, in rising order. All labels share them.
        log_slopes: For each label and piece.
        offsets: For each label, the image of 0. Where that is 0, the sign of a score is kept.
    """

    knots: Tensor
    offsets: Tensor

    def __init__(self, num_labels: int, num_knots: int) -> None:
        super().__init__()
        checks.check_count("num_labels", num_labels, 1, checks.MAX_CLASSES)
        checks.check_count("num_knots", num_knots, 0, MAX_KNOTS)
        self.num_labels = num_labels
        self.num_knots = num_knots
        self.register_buffer("knots", torch.zeros(num_knots))
        self.register_buffer("offsets", torch.zeros(num_labels))
        self.log_slopes = nn.Parameter(torch.zeros(num_labels, num_knots + 1))

    @property
    def keeps_order(self) -> bool:
        return not self.offsets.any()

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return self.num_labels

    def run(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        """With one label, an axis of two holds two classes, whose difference is mapped."""
        curves = torch_private.members(self, ("knots", "log_slopes", "offsets"))
        return serve_scores(x, curves, shift, dim, reading)

    def extra_repr(self) -> str:
        return f"num_labels={self.num_labels}, num_knots={self.num_knots}"


def straight(num_labels: int, slope: float) -> Curves:
    """Temperature scaling."""
    curves = Curves(num_labels, 0).float()
    nn.init.constant_(curves.log_slopes, math.log(slope))
    return curves
