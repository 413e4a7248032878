"""A cheap look at what changing predictions would gain, so that the report can say so."""

import torch
from torch import Tensor

from order_calib.fitting.summary import Summary
from order_calib.fitting.validation import Trial

_MOST_ROWS, _ROWS_A_CLASS, _STEPS = 4000, 10, 15
_FAR_BETTER = 0.95


def advise_on_bias(trial: Trial, summary: Summary, num_classes: int, losses: Tensor) -> str | None:
    """A note, if a temperature and a bias for each class would do far better than `losses`."""
    if summary.classes.shape[1] < num_classes or len(summary) < _ROWS_A_CLASS * num_classes:
        return None
    chosen = torch.randperm(len(summary))[:_MOST_ROWS]
    own = Trial(trial.weights[chosen] / trial.weights[chosen].mean(), 2, trial.slope, False)
    values, labels = summary.values[chosen], summary.labels[chosen]
    depths = ((values - values[:, :1]) * trial.slope).clamp(min=-1e4)
    logits = torch.empty_like(depths).scatter(1, summary.classes[chosen].long(), depths)

    biased = torch.empty(len(chosen))
    for fitted, held in own.splits():
        bias, log_scale = _fit_bias(own, logits[fitted], labels[fitted], own.weights[fitted])
        biased[held] = _losses(logits[held], labels[held], bias, log_scale).detach()
    before, after = own.mean(losses[chosen]), own.mean(biased)
    if after > _FAR_BETTER * before or own.gain(losses[chosen], biased).interval[0] <= 0:
        return None
    return (
        "The classifier is biased toward some classes. A bias for each class would lower the NLL "
        "from "
        f"{before:.3f} to {after:.3f}, but changes predictions. If that is fine, use "
        'method="vector" or "matrix".'
    )


def _losses(logits: Tensor, labels: Tensor, bias: Tensor, log_scale: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits * log_scale.exp() + bias, labels, reduction="none"
    )


def _fit_bias(trial: Trial, logits: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
    parameters = [torch.zeros(shape, requires_grad=True) for shape in (logits.shape[1], ())]

    def terms() -> list[Tensor]:
        return [
            (_losses(logits, labels, *parameters) @ weights + parameters[0].square().sum())
            / len(labels)
        ]

    trial.minimise(parameters, terms, _STEPS)
    return parameters
