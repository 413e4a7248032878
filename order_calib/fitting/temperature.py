"""Temperature scaling, as a root: the expected depth under the top equals the labels' depth."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**17
_MAX_STEPS, _PRECISION = 200, 1e-6
# At the highest temperature, a row's logits span about this much.
_FLATTEST = 0.01
# Deeper than this, in temperatures, a class has no mass that float32 could add.
_NO_MASS = 80


class Fitted(NamedTuple):
    slope: float  # one over the temperature
    # Why no temperature is best.
    problem: str | None = None
    # Whether another map may still make sense of these rows.
    hopeful: bool = True


def fit_temperature(
    depths: Tensor, label_depths: Tensor, weights: Tensor, counts: Tensor
) -> Fitted:
    """`counts` is how many classes each column of `depths` stands for. A mask is infinite."""
    weights = weights / weights.sum()
    target = float(label_depths.double() @ weights)
    size = max(1, _SCORES_AT_ONCE // depths.shape[1])
    masked = bool(depths[:, -1].isinf().any())

    def moments(slope: float) -> tuple[float, float]:
        """The mean over rows of the depth's mean and variance, under the scaled softmax."""
        mean = variance = 0.0
        for rows, share in zip(depths.split(size), weights.split(size), strict=True):
            scaled = (rows * slope).clamp_(max=_NO_MASS)
            mass = torch.threshold(scaled.neg(), -_NO_MASS, -math.inf).exp_()
            total = (mass @ counts).double()
            first = (mass.mul_(scaled) @ counts) / total
            mean += float(first @ share)
            variance += float(((mass.mul_(scaled) @ counts) / total - first * first) @ share)
        return mean / slope, variance / slope**2

    live = depths.nan_to_num(posinf=0) if masked else depths
    sizes = depths.isfinite().float() @ counts if masked else counts.sum()
    uniform = float((live @ (counts / counts.sum())).double() * (counts.sum() / sizes) @ weights)
    if uniform == 0:
        return Fitted(1.0, "Every row is constant, so no temperature changes anything.", False)
    floor, all_wrong = _FLATTEST / uniform, bool((label_depths > 0).all())
    if target >= moments(floor)[0]:
        cause = "Every row is wrong" if all_wrong else "The logits do no better than chance"
        return Fitted(
            floor,
            f"{cause}, so the calibrator all but ignores the scores. Check the labels, and that "
            "a higher score means more likely.",
            not all_wrong,
        )

    leads = torch.where(depths > 0, depths, math.inf).amin(1).nan_to_num(posinf=0)
    problem, margin = None, float(leads.double() @ weights)
    if target == 0:
        target = margin / (len(depths) + 2)
        problem = (
            "Every row is right, so the best temperature would be 0. It is set as if one row in "
            f"{len(depths) + 2} were wrong. Fit on rows that the classifier was not trained on."
        )
    elif all_wrong:
        problem = "Every row is wrong, so only a temperature was fitted. Check the labels."

    # Newton's method on the logarithm of the mean depth, inside a bracket.
    low, high, slope = floor, math.inf, max(floor, 1 / margin)
    for _ in range(_MAX_STEPS):
        mean, variance = moments(slope)
        low, high = (slope, high) if mean > target else (low, slope)
        step = math.log(mean / target) * mean / variance if min(mean, variance) > 0 else math.nan
        fallback = 4 * low if high == math.inf else math.sqrt(low * high)
        slope = slope + step if low <= slope + step <= high else fallback
        # Each step squares the error.
        if abs(step) <= _PRECISION**0.5 * slope / 4 or high <= low * (1 + _PRECISION):
            break
    return Fitted(slope, problem, problem is None)
