"""Temperature scaling, as a root: the expected depth under the top equals the labels' depth."""

import math
from typing import NamedTuple

import torch

from order_calib.fitting.minimise import cache_sized
from order_calib.fitting.summary import Choices

_MAX_STEPS = 200
_PRECISION = 1e-6
# Until the slope has an upper bound, a step that fails multiplies it by this.
_GROWTH = 4
# At the highest temperature, a row's logits span about this much.
_FLATTEST = 0.01
# Logits that lie closer than this count as equal, since their slope could overflow float32.
_LEAST_SPREAD = 1e-30
# Deeper than this, in temperatures, a class has no mass that float32 could add.
_UNDERFLOW = 80
# The prior on the slope: the labels lie at least as deep as if so much of a typical row were wrong.
WRONG_ROWS = 0.5


class Scaling(NamedTuple):
    slope: float  # one over the temperature
    # In nats over all rows: at that slope, and with the scores all but ignored.
    loss: float
    flat_loss: float
    warning: str | None = None
    # Whether another map may still make sense of these rows.
    can_improve: bool = True

    @property
    def is_flat(self) -> bool:
        return self.loss == self.flat_loss


def fit_temperature(choices: Choices) -> Scaling:
    depths, label_depths, weights, counts = choices
    rows = float(weights.sum())
    weights = weights / rows
    observed = float(label_depths.double() @ weights)

    def moments(slope: float) -> tuple[float, float, float]:
        """The depth's mean and variance under the scaled softmax, and the loss."""
        sums = weights.new_zeros(3)
        for part in cache_sized(depths):
            scaled = (depths[part] * slope).clamp_(max=_UNDERFLOW)
            mass = torch.threshold(scaled.neg(), -_UNDERFLOW, -math.inf).exp_()
            total = (mass @ counts).double()
            first = (mass.mul_(scaled) @ counts) / total
            second = (mass.mul_(scaled) @ counts) / total
            sums += torch.stack([first, second - first * first, total.log()]) @ weights[part]
        mean, variance, log_total = sums.tolist()
        return mean / slope, variance / slope**2, rows * (log_total + observed * slope)

    # The depths and the number of the classes that are no masks.
    live = depths
    sizes = counts.sum()
    if depths[:, -1].isinf().any():
        live = depths.nan_to_num(posinf=0)
        sizes = depths.isfinite().float() @ counts
    uniform = float((live @ (counts / counts.sum())).double() * (counts.sum() / sizes) @ weights)
    if uniform < _LEAST_SPREAD:
        return Scaling(
            1.0, 0.0, 0.0, "Every row is constant, so no temperature changes anything.", False
        )
    floor = _FLATTEST / uniform
    all_wrong = (label_depths > 0).all()
    deepest, _, flat_loss = moments(floor)
    if observed >= deepest:
        cause = "Every row is wrong" if all_wrong else "The logits do no better than chance"
        ignored = (
            f"{cause}, so the calibrator all but ignores the scores. Check the labels, and that "
            "a higher score means more likely."
        )
        return Scaling(floor, flat_loss, flat_loss, ignored, not all_wrong)

    leads = torch.threshold(live, 0, math.inf).amin(1).nan_to_num(posinf=0)
    lead = min(float(leads.double() @ weights), float(leads[leads > 0].median()))
    target = max(observed, WRONG_ROWS * lead / (rows + 2 * WRONG_ROWS))

    # Newton's method on the logarithm of the mean depth, inside a bracket.
    low, high = floor, math.inf
    slope = max(floor, 1 / lead)
    for _ in range(_MAX_STEPS):
        mean, variance, loss = moments(slope)
        if mean > target:
            low = slope
        else:
            high = slope
        step = math.log(mean / target) * mean / variance if min(mean, variance) > 0 else math.nan
        fallback = _GROWTH * low if high == math.inf else math.sqrt(low * high)
        slope = slope + step if low <= slope + step <= high else fallback
        # Each step squares the error.
        if abs(step) <= _PRECISION**0.5 * slope / 4 or high <= low * (1 + _PRECISION):
            break
    slope = min(slope, 1 / _LEAST_SPREAD)
    warning = None
    if all_wrong:
        warning = "Every row is wrong, so only a temperature was fitted. Check the labels."
    elif observed == 0:
        warning = (
            "Every row is right, so only a prior keeps the calibrator from certainty. Fit on more "
            "rows, which the classifier was not trained on."
        )
    return Scaling(slope, loss, flat_loss, warning, can_improve=not warning)
