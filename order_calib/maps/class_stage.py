import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.maps.rank_slopes import RankSlopes
from order_calib.ops.serve_rows import Reading
from order_calib.precision import without_autocast
from order_calib.reference.weak_order import MASK_LEVEL


class ClassStage(nn.Module):
    """A map that keeps order, and then a correction for each class, which can change predictions.

    Attributes:
        log_softness: The correction is linear in each `log(1 + probability / softness)`.
        mixing: The weights between classes. They are there only if the stage is `full`.
    """

    log_softness: Tensor

    def __init__(self, first: RankSlopes, full: bool) -> None:
        super().__init__()
        self.first, self.full = first, full
        self.register_buffer("log_softness", torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(first.num_classes))
        self.diagonal = nn.Parameter(torch.zeros(first.num_classes))
        if full:
            self.mixing = nn.Parameter(torch.zeros(first.num_classes, first.num_classes))

    def forward(self, x: Tensor) -> Tensor:
        return self._corrected(self.first(x))

    def serve(self, x: Tensor, dim: int, reading: Reading) -> Tensor:
        logits = self.first.serve(x, dim, reading._replace(as_probabilities=False))
        out = self._corrected(logits.movedim(dim, -1)).movedim(-1, dim).contiguous()
        return out.softmax(dim) if reading.as_probabilities else out

    def _corrected(self, logits: Tensor) -> Tensor:
        bias, diagonal, log_softness = (
            t.to(logits.dtype) for t in (self.bias, self.diagonal, self.log_softness)
        )
        seen = evidence(logits, log_softness)
        with without_autocast(logits):
            mixed = functional.linear(seen, self.mixing.to(seen.dtype)) if self.full else 0
        return torch.where(logits <= MASK_LEVEL, logits, logits + bias + diagonal * seen + mixed)


def evidence(logits: Tensor, log_softness: Tensor | float) -> Tensor:
    """Log-probabilities that level off at a floor, so that no mask or far tail moves the rest."""
    return functional.softplus(logits.clamp(min=MASK_LEVEL).log_softmax(-1) - log_softness)
