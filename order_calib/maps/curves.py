import math

import torch
from torch import Tensor, nn

from order_calib import checks
from order_calib.ops.serve_rows import Reading
from order_calib.ops.serve_scores import MAX_KNOTS, serve_scores
from order_calib.reference.weak_order import MASK_LEVEL


class Curves(nn.Module):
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
        self.num_labels, self.num_knots = num_labels, num_knots
        self.register_buffer("knots", torch.zeros(num_knots))
        self.register_buffer("offsets", torch.zeros(num_labels))
        self.log_slopes = nn.Parameter(torch.zeros(num_labels, num_knots + 1))

    def forward(self, z: Tensor) -> Tensor:
        dim = checks.check_rows("z", z, -1)
        checks.check_classes(z, dim, self.num_labels)
        return self.serve(z, dim, Reading(False, MASK_LEVEL, False))

    def serve(self, z: Tensor, dim: int | None, reading: Reading) -> Tensor:
        """`dim` is the axis of labels, or None if there is one label and no such axis."""
        return serve_scores(z, self.knots, self.log_slopes, self.offsets, dim, reading)

    def of_two_columns(self, x: Tensor, mask_level: float) -> Tensor:
        """Maps the difference of two logits along the last axis. The larger result is 0."""
        x = x.to(checks.result_type(x))
        live = x > mask_level
        first, second = torch.where(live.all(-1, keepdim=True), x, 0.0).unbind(-1)
        largest = torch.finfo(x.dtype).max
        lead = self.serve(
            (second - first).clamp(-largest, largest), None, Reading(False, -math.inf, False)
        )
        # At a tie the gradient is that of the stable order, where the first is ahead.
        out = torch.where(
            lead[..., None] > 0,
            torch.stack([-lead, torch.zeros_like(lead)], -1),
            torch.stack([torch.zeros_like(lead), lead], -1),
        )
        out = torch.where(live, out, x.detach())
        return torch.where((x < math.inf).all(-1, keepdim=True), out, math.nan)

    def extra_repr(self) -> str:
        return f"num_labels={self.num_labels}, num_knots={self.num_knots}"
