"""The paper's baselines. They can change predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.nn.layers import hidden_widths, mlp
from order_calib.nn.served import Map
from order_calib.reference.modules import restore_masks, without_masks
from order_calib.reference.weak_order import MASK_LEVEL
from order_calib.runtime import checks
from order_calib.runtime.precision import without_autocast

MAX_MEMBERS = 20


class Baseline(Map):
    """Temperature scaling plus a learned correction, which starts at zero."""

    log_slope: Tensor

    def __init__(self, num_classes: int, dim: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.dim = dim
        self.register_buffer("log_slope", torch.zeros(()))

    @property
    def keeps_order(self) -> bool:
        return False

    def correct(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        checks.check_module(self, x)
        x = x.movedim(self.dim, -1).to(checks.result_type(x))
        with without_autocast(x):
            out = self.correct(without_masks(x) * self.log_slope.to(x.dtype).exp())
        # NaN for a row with NaN or +inf, and 0 for any other.
        spoiled = x.detach().amax(-1, keepdim=True).clamp(min=0) * 0
        out = restore_masks(torch.where(x > MASK_LEVEL, out, -torch.inf) + spoiled, x)
        return out.movedim(-1, self.dim)


class Affine(Baseline):
    """Vector or matrix scaling (Guo et al., 2017), or Dirichlet calibration (Kull et al., 2019)."""

    def __init__(self, num_classes: int, dim: int, kind: str) -> None:
        super().__init__(num_classes, dim)
        checks.check_choice("kind", kind, ("vector", "matrix", "dirichlet"))
        self.kind = kind
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.diagonal = nn.Parameter(torch.zeros(num_classes))
        if kind != "vector":
            self.mixing = nn.Parameter(torch.zeros(num_classes, num_classes))

    def correct(self, scaled: Tensor) -> Tensor:
        if self.kind == "dirichlet":
            scaled = own_log_probabilities(scaled, self.log_slope.to(scaled.dtype).exp())
        out = scaled + scaled * self.diagonal.to(scaled.dtype) + self.bias.to(scaled.dtype)
        if self.kind == "vector":
            return out
        return out + functional.linear(scaled, self.mixing.to(scaled.dtype))


def own_log_probabilities(scaled: Tensor, slope: Tensor | float) -> Tensor:
    """Those of the classifier itself, and not of its scaled logits, times the slope."""
    return (scaled / slope).log_softmax(-1) * slope


class Unconstrained(Baseline):
    """Adds `share` of the mean of `count` perceptrons, of `(slope * x - centre) / spread`."""

    centre: Tensor

    def __init__(
        self,
        num_classes: int,
        dim: int,
        hidden: Sequence[int],
        count: int,
        spread: float,
        share: float,
    ) -> None:
        super().__init__(num_classes, dim)
        checks.check_count("count", count, 1, MAX_MEMBERS)
        self.hidden = hidden_widths(hidden)
        self.count = count
        self.spread = spread
        self.share = share
        self.members = nn.ModuleList(
            mlp(num_classes, self.hidden, num_classes, zero=True) for _ in range(count)
        )
        self.register_buffer("centre", torch.zeros(()))

    def correct(self, scaled: Tensor) -> Tensor:
        seen = (scaled - self.centre.to(scaled.dtype)) / self.spread
        return scaled + self.share * torch.stack([member(seen) for member in self.members]).mean(0)
