"""The priors of `RankSlopes`, and parameters in which its training is easy."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.methods.ramps import MOST_CLASSES, RAMPS_A_KNOT, Ramps
from order_calib.reference.rank_slopes import ABOVE, BELOW, BIAS, CLASS_WEIGHTS, CONTROLS


class SlopesPrior(NamedTuple):
    """The standard deviation of each kind of weight. They were tuned on calibration splits."""

    constant: float  # of a control, in every row
    trend: float  # of a control, for each standard deviation of a depth
    kink: float  # of one ramp's part in that trend
    gap_depth: float  # of a ramp of the gap's own depth
    together: float  # of all the controls at once, as a multiple of one's
    first_class: float = 0
    beside_gap: float = 0
    bias: float = 0

    def toward(self, other: "SlopesPrior", share: float) -> "SlopesPrior":
        return SlopesPrior(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))

    def wider(self, factor: float) -> "SlopesPrior":
        return self._replace(
            first_class=factor * self.first_class, beside_gap=factor * self.beside_gap
        )


TIMID = SlopesPrior(constant=0.2, trend=0.07, kink=0.04, gap_depth=0.25, together=1.0)
BOLD = SlopesPrior(constant=0.3, trend=0.14, kink=0.15, gap_depth=0.35, together=0.9)
BY_CLASS = BOLD._replace(first_class=0.2, beside_gap=0.22, bias=1.2)
# The deviations for a class hold at so many classes, and fall with this power of their number.
_TUNED_CLASSES = 10
_CLASS_POWER = 0.2


class Information(NamedTuple):
    """A guess at the Hessian: whole for the shared weights, and its diagonal for the classes'."""

    shared: Tensor
    own: Tensor

    @classmethod
    def of(cls, ramps: Ramps, pulls: Tensor, weights: Tensor) -> "Information":
        """`pulls` are each row's gradient for its log-slopes."""
        # Past a few nats, a wrong row's loss is a line and has no curvature.
        pulls = pulls * (weights / pulls.sum(1).clamp(min=1)).sqrt()[:, None]
        features = ramps.features
        on_controls = pulls @ ramps.blank.basis
        by_row = (features.row_ramps[:, :, None] * on_controls[:, None]).flatten(1)
        shared = torch.cat([by_row, (pulls[:, None] @ features.gap_ramps)[:, 0]], 1)

        own = pulls.new_zeros(*features.classes.shape, CLASS_WEIGHTS)
        own[:, 0, :CONTROLS] = on_controls
        own[:, :-1, ABOVE] = own[:, 1:, BELOW] = leading = pulls[:, : ramps.sizes.class_gaps]
        own[..., BIAS] = functional.pad(leading * features.closeness, (1, 1)).diff()
        by_class = own.new_zeros(len(ramps.classes) + 1, CLASS_WEIGHTS)
        by_class.index_add_(0, features.classes.flatten(), own.flatten(0, 1).square())
        return cls(shared.T @ shared, by_class)


class Parameters:
    """Numbers that are standard normal under a prior, turned so that the guess at the Hessian is
    diagonal. That diagonal is `curvature`, less the prior's own, which is 1."""

    def __init__(self, ramps: Ramps, prior: SlopesPrior, information: Information) -> None:
        root = _shared_root(ramps, prior).double()
        variances, axes = torch.linalg.eigh(root.T @ root)
        root = (axes * variances.clamp(min=0).sqrt()).T
        curvature, turn = torch.linalg.eigh(root @ information.shared.double() @ root.T)
        self._root = (turn.T @ root).float()

        deviations = self._root.new_tensor(
            [prior.first_class] * CONTROLS + [prior.beside_gap] * 2 + [prior.bias]
        )
        classes = min(ramps.problem.num_classes, MOST_CLASSES)
        deviations *= (_TUNED_CLASSES / classes) ** _CLASS_POWER
        deviations = functional.pad(deviations.expand(len(ramps.classes), -1), (0, 0, 0, 1))
        self._deviations = deviations if prior.bias else deviations[:0]
        own = information.own[: len(self._deviations)] * self._deviations.square()
        self.curvature = torch.cat([curvature.float().clamp(min=0), own.flatten()])

    def _own(self, numbers: Tensor) -> Tensor:
        return numbers[..., len(self._root) :].unflatten(-1, self._deviations.shape)

    def model(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """From (folds, size) numbers. See `Ramps`."""
        return numbers[:, : len(self._root)] @ self._root, self._own(numbers) * self._deviations

    def class_size(self, numbers: Tensor) -> float:
        """How far the classes' weights outgrow the prior: MacKay's update of its variance."""
        sizes = self._own(numbers)[..., :BIAS]
        curvature = self._own(self.curvature)[..., :BIAS]
        return float(sizes.square().mean(0).sum() / (curvature / (1 + curvature)).sum())


def _shared_root(ramps: Ramps, prior: SlopesPrior) -> Tensor:
    """A matrix that turns independent standard normal numbers into the shared weights."""
    features = ramps.features
    gap_ramps = ramps.sizes.gap_ramps

    def each(size: int, deviation: float) -> Tensor:
        """A number of its own for each of `size` weights."""
        return deviation * torch.eye(size, dtype=torch.float32)

    # A row of padding is one more number, which moves all of those weights together.
    of_a_knot = functional.pad(each(RAMPS_A_KNOT, prior.kink), (0, 0, 1, 0), value=prior.trend)
    rows = torch.kron(torch.diag(1 / ramps.deviations), of_a_knot)
    # The constant takes back each ramp's mean, so that a ramp changes nothing on average.
    rows = torch.cat([rows, -rows @ features.row_ramps[:, :-1].mean(0)[:, None]], 1)
    rows = torch.cat([rows, each(rows.shape[1], prior.constant)[-1:]])
    controls = functional.pad(each(CONTROLS, 1), (0, 0, 0, 1), value=prior.together)
    root = torch.block_diag(torch.kron(rows, controls), each(gap_ramps, prior.gap_depth))
    # A gap ramp counts from its mean at the first gap.
    means = root[:, -gap_ramps:] @ features.gap_ramps[:, 0].mean(0)
    root[:, -gap_ramps - CONTROLS : -gap_ramps] -= means[:, None]
    return root
