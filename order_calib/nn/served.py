"""What a `Calibrator` asks of its map."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.serve_rows import LOGITS, Reading
from order_calib.ops.sort import sort
from order_calib.reference.curve import LEAST_PROBABILITY, OVERSHOOT
from order_calib.runtime import checks, torch_private


class Map(nn.Module):
    """A module from logits to logits, which can also serve scores as a calibrator takes them."""

    @property
    def keeps_order(self) -> bool:
        return True

    def serve(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        """Maps checked scores.

        Args:
            dim: The axis of classes or of labels, or None for one score a row.
            shift: What to add to each class's result. See `Proportions`.
        """
        rows = two_columns(x, reading.probabilities) if dim is None else x.movedim(dim, -1)
        if reading.probabilities:
            rows = _strict_log(rows)
        if reading.mask_doublings:
            rows = _shrunk(rows, reading.mask_doublings, reading.mask_level(x))
        out = self.map_for_serving(rows)
        if shift is not None:
            out = out + shift[0].to(out.dtype)
        if dim is None:
            out = torch.where(x == math.inf, math.inf, out[..., 1] - out[..., 0])
            return out.sigmoid() if reading.as_probabilities else out
        out = out.movedim(-1, dim).contiguous()
        return out.softmax(dim) if reading.as_probabilities else out

    def map_for_serving(self, rows: Tensor) -> Tensor:
        return self(rows)


class KernelMap(Map):
    """A map whose one op does all of `serve`."""

    # The size of the last axis that `forward` takes.
    num_classes: int

    def run(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, *served_with: Any) -> Tensor:
        """Maps logits along the last axis. `serve` passes its other arguments too."""
        if served_with:
            return self.run(x, *served_with)
        dim = checks.check_rows("x", x, -1)
        checks.check_classes(x, dim, self.num_classes)
        return self.run(x, dim, LOGITS, None)

    def serve(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        # A calibrator asks for probabilities only after it has made the same test.
        if reading.as_probabilities or torch_private.are_untouched([self], [KernelMap]):
            return self.run(x, dim, reading, shift)
        return self(x, dim, reading, shift)


def two_columns(scores: Tensor, probabilities: bool) -> Tensor:
    """Adds a last axis: `[0, z]` for a logit, and `[1 - p, p]` for a probability."""
    scores = scores.to(checks.result_type(scores))
    return torch.stack([1 - scores if probabilities else torch.zeros_like(scores), scores], -1)


def _strict_log(probabilities: Tensor) -> Tensor:
    """The logarithm along the last axis, in strict order. Zeros are a finite tie at the bottom.

    A plain logarithm merges neighbouring floats, so this walks down the row with its secants. A row
    with a negative entry, which cannot be probabilities, becomes NaN.
    """
    values, indices = sort(probabilities)
    logs = torch.where(values < -OVERSHOOT, math.nan, values.clamp(min=LEAST_PROBABILITY).log())
    # Scaled up, no gap is so small that its secant overflows.
    scaled = values * 2.0**64
    gaps = scaled[..., :-1] - scaled[..., 1:]
    secants = (logs[..., :-1] - logs[..., 1:]) / torch.where(gaps > 0, gaps, 1.0)
    return cumsum_unsort(scaled, indices, torch.cat([secants, logs[..., :1]], -1))


def _shrunk(x: Tensor, halvings: int, level: float) -> Tensor:
    """Brings a lower mask level to that of `oc.nn`, in strict order even through underflow."""
    values, indices = sort(x)
    factor = 2.0**-halvings
    m = torch.cat([torch.full_like(values[..., 1:], factor), values[..., :1] * factor], -1)
    out = cumsum_unsort(torch.where(values <= level, -math.inf, values), indices, m)
    return torch.where(x <= level, x.detach().to(out.dtype), out)
