"""The bias for each class that would make a map's mean prediction match the labels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.minimise import chunks, minimise
from order_calib.fitting.problem import Problem
from order_calib.maps.built import built
from order_calib.maps.proportions import Proportions

_STEPS, _TOLERANCE = 20, 1e-4
# Each class counts as so much more of a row, so that one that is never seen stays possible.
_SMOOTHING = 0.5
# A map is better than chance if its NLL is under this share of the best constant's.
_UNDER_CHANCE = 0.98
# Lower log-probabilities would pass through denormals, which are slow.
_NO_MASS = -40


def losses_and_pulls(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The NLL of each choice along the last axis, and its gradient."""
    logs, labels = logits.log_softmax(-1), labels.expand(logits.shape[:-1])[..., None]
    losses = -logs.gather(-1, labels)
    pulls = logs.clamp_(min=_NO_MASS).exp_().scatter_add_(-1, labels, -torch.ones_like(losses))
    return losses[..., 0], pulls


class Forecast(NamedTuple):
    """A map's results for (rows, choices). A row makes one choice, or one for each label."""

    logits: Tensor  # of the likeliest classes. In wide rows, the last stands for all the rest
    classes: Tensor  # of those, numbered through all choices. The rest have the next number
    labels: Tensor  # as places in `logits`
    known: Tensor  # whether the choice has a label

    @classmethod
    def leading(cls, logs: Tensor, classes: Tensor, labels: Tensor, width: int) -> "Forecast":
        """From the log-probabilities of each row's likeliest classes."""
        rest = (1 - logs.exp().sum(1, keepdim=True)).clamp(min=torch.finfo(logs.dtype).eps).log()
        matches = torch.cat([classes == labels[:, None], torch.ones_like(rest).bool()], 1)
        classes = torch.cat([classes, torch.full_like(classes[:, :1], width)], 1).long()
        fields = torch.cat([logs, rest], 1), classes, matches.byte().argmax(1), matches[:, -1]
        return cls._make(field[:, None] for field in fields)


class Bias(NamedTuple):
    """Each tensor is (choices, classes). Counts are of independent rows."""

    bias: Tensor
    counts: Tensor  # that are expected with the bias, smoothed
    labelled: Tensor
    predicted: Tensor  # without the bias
    loss: float  # in nats, over all rows
    # The nats that the bias would save on as many new rows, and their spread if there is no bias.
    saving: float
    noise: float

    @property
    def beats_chance(self) -> bool:
        """Whether the map is clearly better than the best constant."""
        shares = self.counts / self.counts.sum(1, keepdim=True)
        return self.loss < _UNDER_CHANCE * -float((self.labelled * shares.log()).sum())


def fit_bias(forecast: Forecast, weights: Tensor, width: int) -> Bias:
    """The prior's variance is what the misses show beyond chance: empirical Bayes."""
    size = forecast.logits.shape[1] * width

    def sums(bias: Tensor) -> Iterator[Tensor]:
        """By class: the loss, its gradient, its curvature, and the labels."""
        for rows in chunks(forecast.logits):
            logits, classes, labels, known = (field[rows] for field in forecast)
            losses, pulls = losses_and_pulls(logits + bias.take(classes), labels)
            share = weights[rows, None] * known
            by_label, by_class = classes.gather(2, labels[..., None]).flatten(), classes.flatten()
            pulled = pulls * share[..., None]
            terms = [(by_label, losses * share), (by_class, pulled)]
            if not bias.any():
                terms += [(by_class, pulled.abs() * (1 - pulls.abs())), (by_label, share)]
            yield torch.stack([at.bincount(term.flatten(), size + 1) for at, term in terms])

    def totals(bias: Tensor) -> Tensor:
        return torch.stack(list(sums(torch.cat([bias, bias.new_zeros(1)])))).sum(0)

    found = weights.new_zeros(1, size)
    before, misses, curvature, labelled = totals(found[0])
    curvature = curvature[:-1] + _SMOOTHING
    variance = float((misses[:-1].square() / curvature - 1).sum() / curvature.sum())

    def objective(bias: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradient = totals(bias[0])[:2]
        return losses.sum() + bias.square().sum(1) / (2 * variance), gradient[:-1] + bias / variance

    after, left, freedom = before, misses, 0.0
    if variance > 0:
        found = minimise(objective, found, curvature + 1 / variance, _STEPS, _TOLERANCE).parameters
        after, left = totals(found[0])[:2]
        freedom = float((curvature / (curvature + 1 / variance)).sum()) * (1 - 1 / width)

    def spread(counts: Tensor) -> Tensor:
        return (counts[:-1] + counts[-1] / size).clamp(min=0).view(-1, width)

    counts = spread(labelled + left) + _SMOOTHING, spread(labelled), spread(labelled + misses)
    saving = float((before - after).sum()) - freedom
    return Bias(found.view(-1, width), *counts, float(before.sum()), saving, math.sqrt(size / 2))


def proportions(problem: Problem, of_map: Bias, of_temperature: Bias) -> Proportions:
    """A map that keeps order bends to make up for a bias, so `adapt` may do better without it."""
    best = min(of_map, of_temperature, key=lambda found: found.loss - found.saving)
    bias, slope = best.bias, None if best is of_map else problem.slope
    if not problem.lone_scores:
        # The rows cannot show how common the map takes an absent class to be. Assume the average.
        taken = best.counts.log() - bias
        bias = bias - problem.absences().expm1() * (
            taken - taken[best.labelled >= 1].mean()
        ).nan_to_num(0)
    tensors = {"counts": best.counts, "bias": bias}
    return built(lambda: Proportions(len(bias), bias.shape[1], adapted=False, slope=slope), tensors)
