import torch
from torch import Tensor, nn

from order_calib.maps.rank_slopes import RankSlopes
from order_calib.nn.served import Map
from order_calib.ops.serve_rows import LOGITS, Reading
from order_calib.runtime import checks, torch_private


class ClassStage(Map):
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
        mixing = nn.Parameter(torch.zeros(first.num_classes, first.num_classes)) if full else None
        self.register_parameter("mixing", mixing)

    @property
    def keeps_order(self) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        dim = checks.check_rows("x", x, -1)
        checks.check_classes(x, dim, self.first.num_classes)
        return self.serve(x, dim, LOGITS, None)

    def serve(self, x: Tensor, dim: int | None, reading: Reading, shift: Tensor | None) -> Tensor:
        names = "first", "log_softness", "bias", "diagonal", "mixing"
        first, *stage = torch_private.members(self, names)
        return first.serve(x, dim, reading, shift, stage)
