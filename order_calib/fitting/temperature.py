"""Temperature scaling, as a root: the expected depth under the top equals the labels' depth."""

import math
from typing import NamedTuple

from torch import Tensor

from order_calib.fitting.summary import Summary

_CHUNK = 4096
_MAX_STEPS = 200
# At the highest temperature, a row's logits span about this much.
_FLATTEST = 0.01


class Fitted(NamedTuple):
    slope: float  # one over the temperature
    # Why no temperature is best, and so nothing more can be learned.
    problem: str | None


def fit_temperature(summary: Summary, counts: Tensor) -> Fitted:
    """`counts` is how many classes each kept rank stands for."""
    weights = summary.weights / summary.weights.sum()
    top = summary.values[:, :1].double()
    label_depths = top[:, 0] - summary.label_values
    target = float(label_depths @ weights)

    def moments(slope: float) -> tuple[float, float]:
        """The mean over rows of the depth's mean and variance, under the scaled softmax."""
        mean = variance = 0.0
        for rows, share in zip(summary.values.split(_CHUNK), weights.split(_CHUNK), strict=True):
            depths = (rows[:, :1].double() - rows).nan_to_num(posinf=0)
            mass = (depths * -slope).clamp(min=-700).exp() * (counts * rows.isfinite())
            mass /= mass.sum(1, keepdim=True)
            first = (mass * depths).sum(1)
            mean += float(first @ share)
            variance += float(((mass * depths * depths).sum(1) - first * first) @ share)
        return mean, variance

    uniform = moments(0)[0]
    if uniform == 0:
        return Fitted(1.0, "Every row is constant, so no temperature changes anything.")
    floor = _FLATTEST / uniform
    if target >= moments(floor)[0]:
        cause = (
            "Every row is wrong"
            if (label_depths > 0).all()
            else "The logits do no better than chance"
        )
        return Fitted(floor, f"{cause}, so the calibrator is almost uniform. Check the labels.")

    runner_up = summary.values.masked_fill(summary.values >= summary.values[:, :1], -math.inf).amax(
        1
    )
    margin = float((top[:, 0] - runner_up).nan_to_num(posinf=0) @ weights)
    problem = None
    if target == 0:
        target = margin / (len(summary) + 2)
        problem = (
            "Every row is right, so the best temperature would be 0. It is set as if one row in "
            f"{len(summary) + 2} were wrong. Fit on rows that the classifier was not trained on."
        )
    elif (label_depths > 0).all():
        problem = "Every row is wrong, so only a temperature was fitted. Check the labels."

    # Newton's method on the logarithm of the mean depth, inside a bracket.
    low, high, slope = floor, math.inf, max(floor, 1 / margin)
    for _ in range(_MAX_STEPS):
        mean, variance = moments(slope)
        low, high = (slope, high) if mean > target else (low, slope)
        step = math.log(mean / target) * mean / variance if min(mean, variance) > 0 else math.nan
        if abs(step) <= 1e-9 * slope or high <= low * (1 + 1e-9):
            break
        fallback = 4 * low if high == math.inf else math.sqrt(low * high)
        slope = slope + step if low < slope + step < high else fallback
    return Fitted(slope, problem)
