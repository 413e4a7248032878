import torch
from torch import Tensor, nn

from order_calib.runtime import checks


class Proportions(nn.Module):
    """How common each class was in a fit, and for an adapted calibrator, what it adds for others.

    Each tensor is (choices, classes). A row makes one choice. A multi-label row makes one for each
    label, between absent and present.

    Attributes:
        counts: The independent rows of each class, smoothed.
        bias: What the map's results lack of predicting those counts.
        shift: What is added to the map's results: that bias, and the logarithm of how much more
            common each class is to be. It is there only if the calibrator is `adapted`.
        slope: That of temperature scaling, if the bias is for that and not for the map.
    """

    counts: Tensor
    bias: Tensor
    shift: Tensor

    def __init__(
        self, choices: int, classes: int, adapted: bool, slope: float | None = None
    ) -> None:
        super().__init__()
        checks.check_count("choices", choices, 1, checks.MAX_CLASSES)
        checks.check_count("classes", classes, 2, checks.MAX_CLASSES)
        self.choices = choices
        self.classes = classes
        self.adapted = adapted
        self.slope = slope
        for name in ("counts", "bias", "shift") if adapted else ("counts", "bias"):
            self.register_buffer(name, torch.zeros(choices, classes))
