import math
from typing import Any

import torch
from torch import Tensor, nn

from order_calib import checks, labelled
from order_calib.fitting.report import Report
from order_calib.nn.diagonal import TableMap
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.sort import sort


class Calibrator(nn.Module):
    """What `fit` returns: a module from a classifier's scores to calibrated logits.

    It takes scores as they were given to `fit`: logits or probabilities, with classes along `dim`
    or one score a row, in any float type.

    Attributes:
        map: The fitted map, which takes logits along the last axis.
        report: What the fit chose, and how well that did.
    """

    def __init__(
        self, map: nn.Module, num_classes: int, dim: int, binary: bool, probabilities: bool
    ) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 2, checks.MAX_CLASSES)
        self.map, self.num_classes, self.dim = map, num_classes, dim
        self.binary, self.probabilities = binary, probabilities
        self.report: Report | None = None

    def forward(self, logits: Any) -> Tensor:
        x = labelled.as_scores(logits)
        if self.binary:
            if x.ndim > 1:
                checks.check_classes(x, checks.check_rows("logits", x, self.dim), 1)
            out = self._rows(labelled.two_columns(x, self.probabilities))
            return out[..., 1] - out[..., 0]
        dim = checks.check_rows("logits", x, self.dim)
        checks.check_classes(x, dim, self.num_classes)
        return self._rows(x.movedim(dim, -1)).movedim(-1, dim).contiguous()

    def predict_proba(self, logits: Any) -> Tensor:
        """Probabilities in the shape of `logits`. For one score a row, that of class 1."""
        out = self(logits)
        return out.sigmoid() if self.binary else out.softmax(self.dim)

    def _rows(self, x: Tensor) -> Tensor:
        out = self.map(strict_log(x) if self.probabilities else x)
        if isinstance(self.map, TableMap):
            # The other maps put the top at zero themselves.
            out = out - out.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(out.dtype).min)
        return out

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, dim={self.dim}, probabilities={self.probabilities}"


def strict_log(probabilities: Tensor) -> Tensor:
    """The logarithm along the last axis, in strict order. Zeros are a finite tie at the bottom.

    A plain logarithm merges neighbouring floats, so this walks down the row with its secants. A row
    with a negative entry, which cannot be probabilities, becomes NaN.
    """
    values, indices = sort(probabilities)
    logs = torch.where(
        values < 0, math.nan, values.clamp(min=torch.finfo(torch.float32).tiny).log()
    )
    # Scaled up, no gap is so small that its secant overflows.
    scaled = values * 2.0**64
    gaps = scaled[..., :-1] - scaled[..., 1:]
    secants = (logs[..., :-1] - logs[..., 1:]) / torch.where(gaps > 0, gaps, 1.0)
    return cumsum_unsort(scaled, indices, torch.cat([secants, logs[..., :1]], -1))
