"""Tells probabilities from logits, so that neither is taken for the other in silence."""

import dataclasses
import math

import torch
from torch import Tensor

from order_calib.reference.curve import OVERSHOOT

# Probabilities that were rounded to a half type miss 1 by this much.
_SUM_TOLERANCE = 0.02
# Probabilities that were rounded to decimals lie this close to them, in units of the last one.
_DECIMALS, _OFF_DECIMAL = (1, 2, 3, 4), 0.06
# Fewer single logits than this can all lie between 0 and 1 by chance.
_SCORES_TO_SUSPECT = 20
# A served batch is refused only if logits would look so like probabilities less often than this.
_NEVER = 1e-9
# A softmax in float32 sums to 1 within this, whatever type it is then kept in.
_SOFTMAX_ROUNDING = 1e-5
_GLANCE, _ROWS_COMPARED = 1024, 4096


class WrongKindError(ValueError):
    """Scores are probabilities where logits were expected, or the reverse."""


def in_range(scores: Tensor) -> Tensor:
    """Whether each score can be a probability, perhaps with a rounding error."""
    return (scores >= -OVERSHOOT) & (scores <= 1 + OVERSHOOT)


def is_distribution(scores: Tensor) -> Tensor:
    """Whether each row is non-negative and sums to 1, as nearly as its rounding allows."""
    excess, non_negative = scores.sum(1) - 1, scores.amin(1) >= -OVERSHOOT
    fits = excess.abs() <= _SUM_TOLERANCE
    doubtful = (non_negative & ~fits).nonzero()[:, 0]
    rows, excess = scores[doubtful], excess[doubtful]
    for decimals in _DECIMALS if len(doubtful) else ():
        units = rows * 10**decimals
        rounded = ((units - units.round()).abs() <= _OFF_DECIMAL).all(1)
        # Any entry may have lost half a unit, but a zero has gained nothing.
        moved = torch.where(excess > 0, (rows > 0).sum(1), rows.shape[1])
        fits[doubtful] |= rounded & (excess.abs() <= moved * 0.5 / 10**decimals)
    return fits & non_negative


@dataclasses.dataclass(frozen=True)
class Resemblance:
    """How many rows, or scores that stand alone, look like probabilities. These add up."""

    alike: int = 0
    rows: int = 0
    lone_scores: int = 0

    def __add__(self, other: "Resemblance") -> "Resemblance":
        return Resemblance(
            self.alike + other.alike, self.rows + other.rows, self.lone_scores + other.lone_scores
        )

    @property
    def share(self) -> float:
        return self.alike / max(self.rows + self.lone_scores, 1)

    def check(self, probabilities: bool | None) -> None:
        """Refuses probabilities that nobody has called either that or logits."""
        telling = self.rows or self.lone_scores >= _SCORES_TO_SUSPECT
        if probabilities is None and self.share == 1 and telling:
            rule = "row is non-negative and sums to 1" if self.rows else "score lies from 0 to 1"
            raise WrongKindError(
                f"Every {rule}, so these are probabilities: pass probabilities=True. If they "
                "really are logits, pass probabilities=False."
            )


def check_probabilities(x: Tensor) -> None:
    low, high = map(float, x.detach().aminmax())
    if low < -OVERSHOOT or high > 1 + OVERSHOOT:
        raise WrongKindError(
            f"This calibrator was fitted on probabilities, and these scores run from {low:.4g} to "
            f"{high:.4g}. If they are logits, take their softmax or sigmoid first."
        )


def check_logits(x: Tensor, dim: int | None, fitted_share: float) -> None:
    """Refuses a batch that real logits would all but never make.

    Args:
        dim: The axis of classes, or None if each score stands alone.
        fitted_share: How much of what the calibrator was fitted on looked like probabilities.
    """
    # Nearly every batch of logits is cleared by its first score, or by a glance at a few more.
    if not (x.ndim and 0 <= x.as_strided((), ()).item() <= 1):
        return
    if (x if x.numel() <= _GLANCE else x[(0,) * (x.ndim - 1)][:_GLANCE]).min().item() < 0:
        return
    rows = x.detach().reshape(-1, 1) if dim is None else x.detach().movedim(dim, -1)
    low, high = map(float, rows.aminmax())
    if not 0 <= low <= high <= 1 + OVERSHOOT:
        return
    rows, chance, rule = rows.reshape(-1, rows.shape[-1]), 0.5, "score lies from 0 to 1"
    if dim is not None:
        rounding, rows = max(torch.finfo(x.dtype).eps, _SOFTMAX_ROUNDING), rows.cpu().double()
        if not is_distribution(rows).all():
            return
        if (rows.sum(1) - 1).abs().amax() <= rounding:
            # The volume of all such rows, if logits are spread over a unit or more.
            chance = 2 * rounding * math.exp(-math.lgamma(rows.shape[1]))
        rule = "row is non-negative and sums to 1"
    # Repeats, as in a batch of padding, are no further evidence.
    spread = rows[:: math.ceil(len(rows) / _ROWS_COMPARED)].float().cpu()
    if max(chance, fitted_share) ** len(spread.unique(dim=0)) < _NEVER:
        raise WrongKindError(
            f"This calibrator was fitted on logits, and every {rule}, so these are probabilities. "
            "Give it the logits, or fit with probabilities=True. If they really are logits, fit "
            "with probabilities=False, or set the calibrator's lookalike_share to None."
        )
