"""Tells probabilities from logits, so that neither is taken for the other in silence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.data.errors import InputError
from order_calib.reference.curve import LEAST_PROBABILITY, OVERSHOOT
from order_calib.reference.weak_order import MASK_LEVEL

# A softmax in float32 sums to 1 within this, whatever type it is then kept in.
SOFTMAX_ROUNDING = 1e-5
# Probabilities that were rounded to a half type miss 1 by this much.
_SUM_TOLERANCE = 0.02
# Probabilities may have been rounded to so many decimals.
_DECIMALS = (1, 2, 3, 4)
# Storing such a decimal in binary moves it by up to this share of its last digit's unit.
_OFF_DECIMAL = 0.06
# Fewer logits than this can all lie between 0 and 1 by chance.
_SCORES_TO_SUSPECT = 20
# A served batch is refused only if logits would look so like probabilities less often than this.
_NEVER = 1e-9
# So many rows of a served batch are searched for repeats.
_ROWS_COMPARED = 4096


def in_range(scores: Tensor) -> Tensor:
    """Whether each score can be a probability, perhaps with a rounding error."""
    return (scores >= -OVERSHOOT) & (scores <= 1 + OVERSHOOT)


def all_in_range(scores: Tensor) -> bool:
    low, high = map(float, scores.detach().aminmax())
    return -OVERSHOOT <= low <= high <= 1 + OVERSHOOT


def masks_as_zeros(scores: Tensor) -> Tensor:
    return torch.threshold(scores, MASK_LEVEL, 0)


def logarithms(probabilities: Tensor) -> Tensor:
    """Finite for a probability of 0, and -inf for a mask."""
    logs = probabilities.clamp(min=LEAST_PROBABILITY).log()
    return logs.masked_fill(probabilities <= MASK_LEVEL, -math.inf)


def is_distribution(scores: Tensor) -> Tensor:
    """Whether each row is non-negative and sums to 1, as nearly as its rounding allows."""
    excess = scores.sum(1) - 1
    non_negative = scores.amin(1) >= -OVERSHOOT
    fits = excess.abs() <= _SUM_TOLERANCE
    doubtful = non_negative & ~fits
    if doubtful.any():
        rows = scores[doubtful]
        excess = excess[doubtful]
        # Any entry may have lost half a unit, but a zero has gained nothing.
        moved = torch.where(excess > 0, (rows > 0).sum(1), rows.shape[1])
        for decimals in _DECIMALS:
            units = rows * 10**decimals
            rounded = ((units - units.round()).abs() <= _OFF_DECIMAL).all(1)
            fits[doubtful] |= rounded & (excess.abs() <= moved * 0.5 / 10**decimals)
    return fits & non_negative


class Resemblance(NamedTuple):
    """How far some rows look like probabilities. A score that stands alone counts as a row."""

    lone: bool = False
    rows: int = 0
    alike: int = 0  # rows that sum to 1, or lone scores from 0 to 1
    scores: int = 0  # that are no masks
    lowest: float = 0.0
    highest: float = 0.0

    @classmethod
    def of(cls, scores: Tensor, lone: bool) -> "Resemblance":
        live = scores
        count = scores.numel()
        lowest = float(scores.amin())
        if lowest <= MASK_LEVEL:
            live = masks_as_zeros(scores)
            count = int((scores > MASK_LEVEL).sum())
            lowest = float(live.amin())
        alike = in_range(scores) if lone else is_distribution(live)
        return cls(lone, alike.numel(), int(alike.sum()), count, lowest, float(live.amax()))

    def plus(self, other: "Resemblance") -> "Resemblance":
        if self.rows and other.rows and self.lone != other.lone:
            raise InputError(
                "Every batch must have the same kind of rows: some have one score for each label, "
                "and others a score for each class."
            )
        return Resemblance(
            self.lone or other.lone,
            self.rows + other.rows,
            self.alike + other.alike,
            self.scores + other.scores,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
        )

    @property
    def share(self) -> float:
        return self.alike / self.rows

    def check(self, probabilities: bool | None) -> None:
        """Refuses no rows at all, and possible probabilities that nobody has called either kind."""
        if not self.rows:
            raise InputError(
                "There are no rows: none were given, or all are unlabelled or have weight 0."
            )
        # Rounding can take a probability under 0, but only by a small share of the largest.
        from_0_to_1 = -self.lowest / OVERSHOOT <= self.highest <= 1 + OVERSHOOT
        if probabilities is not None or not from_0_to_1:
            return
        if self.lone:
            is_suspect = self.scores >= _SCORES_TO_SUSPECT
        else:  # rows of zeros can only be logits
            is_enough = self.scores >= _SCORES_TO_SUSPECT or self.alike == self.rows
            is_suspect = is_enough and self.highest > 0
        if is_suspect:
            raise InputError(
                "Every score lies from 0 to 1, which suggests that these are probabilities.",
                "If they are, pass probabilities=True. For logits, pass probabilities=False.",
                option="probabilities",
            )


def check_served_probabilities(rows: Tensor) -> None:
    """Refuses scores outside 0 to 1. A row with NaN or +inf is served as NaN, and is not judged."""
    judged = rows[(rows < math.inf).all(-1)]
    if not in_range(judged).all():
        raise InputError(
            "This calibrator was fitted on probabilities, and these scores run from "
            f"{judged.min():.4g} to {judged.max():.4g}. If they are logits, take their softmax or "
            "sigmoid first."
        )


def check_served_logits(rows: Tensor, fitted_share: float) -> None:
    """Refuses a batch that real logits would all but never make.

    Args:
        rows: With classes last. A score that stands alone is a row of one.
        fitted_share: How much of what the calibrator was fitted on looked like probabilities.
    """
    if not 0 <= rows.min() <= rows.max() <= 1 + OVERSHOOT:
        return
    rounding = max(torch.finfo(rows.dtype).eps, SOFTMAX_ROUNDING)
    width = rows.shape[-1]
    rows = rows.reshape(-1, width).cpu().double()
    chance = 0.5  # that one row of logits looks so
    rule = "score lies from 0 to 1"
    if width > 1:
        if not is_distribution(rows).all():
            return
        if (rows.sum(1) - 1).abs().amax() <= rounding:
            # The volume of all such rows, if logits are spread over a unit or more.
            chance = 2 * rounding * math.exp(-math.lgamma(width))
        rule = "row is non-negative and sums to 1"
    # Repeats, as in a batch of padding, are no further evidence.
    distinct = rows[:: math.ceil(len(rows) / _ROWS_COMPARED)].float().unique(dim=0)
    if max(chance, fitted_share) ** len(distinct) < _NEVER:
        raise InputError(
            f"This calibrator was fitted on logits, and every {rule}, so these are probabilities. "
            "Give it the logits, or fit with probabilities=True. If they really are logits, fit "
            "with probabilities=False, which turns this check off."
        )
