"""The bias for each class that would make a map's mean prediction match the labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.arrays import selected
from order_calib.fitting.method import Forecast, Method
from order_calib.fitting.minimise import cache_sized, losses_and_pulls, minimise
from order_calib.fitting.problem import Problem
from order_calib.maps.built import built
from order_calib.maps.proportions import Proportions

_STEPS = 20
_TOLERANCE = 1e-4
# Each class counts as so much more of a row, so that one that is never seen stays possible.
_SMOOTHING = 0.5
# A map is better than chance if its NLL is under this share of the best constant's.
_UNDER_CHANCE = 0.98


class Bias(NamedTuple):
    """Each tensor is (choices, classes). Counts are of independent rows."""

    bias: Tensor
    counts: Tensor  # that are expected with the bias, smoothed
    labelled: Tensor
    predicted: Tensor  # without the bias
    loss: float  # in nats, over all rows
    saving: float  # the nats that the bias would save on as many new rows

    @property
    def beats_chance(self) -> bool:
        """Whether the map is clearly better than the best constant."""
        shares = self.counts / self.counts.sum(1, keepdim=True)
        return self.loss < _UNDER_CHANCE * -float((self.labelled * shares.log()).sum())


def fit_biases(method: Method, outputs: Tensor, keeps_order: bool) -> tuple[Bias, Bias]:
    """The bias of the map with these outputs, and that of temperature scaling.

    A map that keeps order bends to make up for a bias, so `adapt` may do better without it. A map
    for classes that does not keep order has absorbed the bias, of which the report still tells.
    Otherwise the second bias is of no use, and the first stands in for it.
    """
    view = method.view
    problem = method.problem
    of_map = _fit_bias(view.forecast(outputs), problem)
    needs_both = not problem.lone_scores
    if keeps_order:
        needs_both = of_map.saving > 0
    return of_map, _fit_bias(view.forecast(view.scaled(1)), problem) if needs_both else of_map


def _fit_bias(forecast: Forecast, problem: Problem) -> Bias:
    """The prior's variance is what the misses show beyond chance: empirical Bayes."""
    width = 2 if problem.lone_scores else problem.num_classes
    size = forecast.logits.shape[1] * width
    weights = problem.folds.weights

    def totals(bias: Tensor) -> Tensor:
        """By class: the loss and its gradient, and with no bias, its curvature and the labels."""
        bias = functional.pad(bias, (0, 1))  # the classes that are not among the likeliest
        parts = []
        for rows in cache_sized(forecast.logits):
            logits, classes, labels, known = selected(forecast, rows)
            losses, pulls = losses_and_pulls(logits + bias.take(classes), labels)
            share = weights[rows, None] * known
            by_label = classes.gather(2, labels[..., None])
            pulled = pulls * share[..., None]
            terms = [(by_label, losses * share), (classes, pulled)]
            if not bias.any():
                terms += [(classes, pulled.abs() * (1 - pulls.abs())), (by_label, share)]
            parts.append(
                torch.stack([c.flatten().bincount(t.flatten(), size + 1) for c, t in terms])
            )
        return torch.stack(parts).sum(0)

    found = weights.new_zeros(1, size)
    before, misses, curvature, labelled = totals(found)
    curvature = curvature[:-1] + _SMOOTHING
    variance = float((misses[:-1].square() / curvature - 1).sum() / curvature.sum())

    def objective(bias: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradient, *_ = totals(bias)
        return losses.sum() + bias.square().sum(1) / (2 * variance), gradient[:-1] + bias / variance

    misses_left = misses
    saving = 0.0
    if variance > 0:
        precision = curvature + 1 / variance
        found = minimise(objective, found, precision, _STEPS, _TOLERANCE).parameters
        after, misses_left, *_ = totals(found)
        freedom = float((curvature / precision).sum()) * (1 - 1 / width)
        saving = float((before - after).sum()) - freedom

    def spread(counts: Tensor) -> Tensor:
        """Divides the count of the unlikely classes among all."""
        return (counts[:-1] + counts[-1] / size).clamp(min=0).view(-1, width)

    return Bias(
        found.view(-1, width),
        counts=spread(labelled + misses_left) + _SMOOTHING,
        labelled=spread(labelled),
        predicted=spread(labelled + misses),
        loss=float(before.sum()),
        saving=saving,
    )


def proportions(problem: Problem, of_map: Bias, of_temperature: Bias) -> Proportions:
    """What `adapt` needs, for whichever of the two does better with its bias."""
    best = min(of_map, of_temperature, key=lambda found: found.loss - found.saving)
    bias = best.bias
    if not problem.lone_scores:
        # The rows cannot show how common the map takes an absent class to be. Assume the average.
        taken = best.counts.log() - bias
        excess = (taken - taken[best.labelled >= 1].mean()).nan_to_num(0)
        bias = bias - problem.absences().expm1() * excess
    slope = None if best is of_map else problem.slope
    tensors = {"counts": best.counts, "bias": bias}
    return built(lambda: Proportions(len(bias), bias.shape[1], adapted=False, slope=slope), tensors)
