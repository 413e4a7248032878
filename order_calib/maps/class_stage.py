from typing import Any

import torch
from torch import Tensor, nn

from order_calib.maps.rank_slopes import RankSlopes
from order_calib.nn.served import KernelMap
from order_calib.ops.serve_rows import Reading
from order_calib.reference.serving import corrected
from order_calib.reference.weak_order import with_finite_gradient_of
from order_calib.runtime import torch_private
from order_calib.runtime.dispatch import needs_gradient
from order_calib.runtime.op import Tensors


class ClassStage(KernelMap):
    """A map that keeps order, and then a correction for each class, which can change predictions.

    Attributes:
        log_softness: The correction is linear in each `log(1 + probability / softness)`.
        mixing: The weights between classes. They are there only if the stage is `full`.
    """

    log_softness: Tensor

    def __init__(self, first: RankSlopes, full: bool) -> None:
        super().__init__()
        self.first = first
        self.full = full
        self.register_buffer("log_softness", torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(first.num_classes))
        self.diagonal = nn.Parameter(torch.zeros(first.num_classes))
        mixing = nn.Parameter(torch.zeros(first.num_classes, first.num_classes)) if full else None
        self.register_parameter("mixing", mixing)

    @property
    def keeps_order(self) -> bool:
        return False

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return self.first.num_classes

    def run(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        names = "first", "log_softness", "bias", "diagonal", "mixing"
        first, *stage = torch_private.members(self, names)
        if torch_private.are_untouched([first], [KernelMap]):
            out = first.run(x, dim, reading, shift, stage)
            if not needs_gradient(x):
                return out
            # The first map has a kernel for its gradient, which only the two steps can reach.
            return with_finite_gradient_of(
                self._in_two_steps(x, dim, reading, [*stage, shift]), out
            )
        return self._in_two_steps(x, dim, reading, [*stage, shift])

    def _in_two_steps(self, x: Tensor, dim: Any, reading: Reading, correction: Tensors) -> Tensor:
        logits = self.first.serve(x, dim, reading._replace(as_probabilities=False), None)
        out = corrected(logits.movedim(dim, -1), correction).movedim(-1, dim).contiguous()
        return out.softmax(dim) if reading.as_probabilities else out
