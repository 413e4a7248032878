"""Fits the methods that need whole rows: the baselines, and the paper's own networks."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.fitting.baselines import Affine, Unconstrained
from order_calib.fitting.ensemble import Ensemble
from order_calib.fitting.summary import Summary
from order_calib.fitting.validation import Outcome, Trial
from order_calib.nn.diagonal import Temperature
from order_calib.nn.ranked import OrderInvariant, OrderPreserving
from order_calib.nn.sorted_map import without_masks
from order_calib.reference.weak_order import MASK_LEVEL

PENALTIES = (1e5, 1e4, 1e3, 1e2, 1e1, 1.0)
_STEPS = 100
# The held-out loss can rise a little and fall again as the penalty is relaxed, but not from here.
_HOPELESS = 1.05
_SCORES_AT_ONCE = 2**20
# Adam's settings are the paper's authors'.
_LEARNING_RATE, _WEIGHT_DECAY, _EPOCHS = 0.005, 0.0005, 40
_PATIENCE, _BATCHES_AN_EPOCH = 6, 16


def paper_architectures(num_classes: int) -> list[tuple[int, ...]]:
    widths = (1, 2, 10, 20, 50, 100, 150) if num_classes <= 100 else (2, 10, 20, 50, 100, 150, 500)
    return [(width,) * depth for depth in (1, 2, 3) for width in widths]


def _losses(model: nn.Module, summary: Summary, rows: Tensor) -> Tensor:
    return functional.cross_entropy(
        model(summary.whole[rows]), summary.labels[rows], reduction="none"
    )


@torch.no_grad()
def _held_out_losses(trial: Trial, models: Sequence[nn.Module], summary: Summary) -> Tensor:
    losses = torch.empty(len(summary))
    for model, (_, held) in zip(models, trial.splits(), strict=True):
        for rows in held.split(max(1, _SCORES_AT_ONCE // summary.whole.shape[1])):
            losses[rows] = _losses(model, summary, rows)
    return losses


def temperature_losses(trial: Trial, summary: Summary) -> Tensor:
    scaling = Temperature(temperature=1 / trial.slope)
    return _held_out_losses(trial, [scaling] * trial.folds, summary)


def fit_affine(trial: Trial, summary: Summary, kind: str, penalties: Sequence[float]) -> Outcome:
    """Relaxes the penalty from warm starts, and averages the folds of the best one."""
    start = Affine(summary.whole.shape[1], -1, kind)
    start.log_slope.fill_(math.log(trial.slope))
    models = [copy.deepcopy(start) for _ in range(trial.folds)]
    best: Outcome | None = None
    for penalty in trial.track(penalties, kind):
        for model, (fitted, _) in zip(models, trial.splits(), strict=True):
            _train_affine(trial, model, summary, fitted, penalty)
        losses = _held_out_losses(trial, models, summary)
        if best is not None and trial.mean(losses) > trial.mean(best.losses):
            if trial.mean(losses) > _HOPELESS * trial.mean(best.losses):
                break
            continue
        mean = copy.deepcopy(start)
        for name, parameter in mean.named_parameters():
            parameter.data = torch.stack([model.get_parameter(name).data for model in models]).mean(
                0
            )
        best = Outcome(mean, losses, {kind: 1.0}, {kind: trial.mean(losses)}, {"penalty": penalty})
    assert best is not None
    return best


def _train_affine(
    trial: Trial, model: Affine, summary: Summary, rows: Tensor, penalty: float
) -> None:
    total, chunks = float(trial.weights[rows].sum()), []
    for part in rows.split(max(1, _SCORES_AT_ONCE // model.num_classes)):
        x = summary.whole[part]
        masks = torch.where(x > MASK_LEVEL, 0.0, -math.inf)
        chunks.append(
            (without_masks(x) * trial.slope, masks, summary.labels[part], trial.weights[part])
        )

    def terms() -> Iterator[Tensor]:
        yield model.penalty() * (penalty / total)
        for scaled, masks, labels, weights in chunks:
            yield (
                functional.cross_entropy(model.correct(scaled) + masks, labels, reduction="none")
                @ weights
                / total
            )

    trial.minimise(model.parameters(), terms, _STEPS, tolerance=2e-5)


def fit_network(
    trial: Trial,
    summary: Summary,
    method: str,
    head: int | None,
    architectures: Sequence[Sequence[int]],
) -> Outcome:
    """Trains each architecture with Adam, and returns the folds of the best one as an ensemble."""
    num_classes = summary.whole.shape[1]
    centre = float(without_masks(summary.values).mean()) * trial.slope

    def make(hidden: Sequence[int], members: Sequence[Any] = ()) -> Any:
        model: Any
        if method == "unconstrained":
            model = Unconstrained(num_classes, -1, hidden, len(members) or 1)
            model.members = nn.ModuleList(members or model.members)
        else:
            family = OrderInvariant if method == "oi" else OrderPreserving
            model = Ensemble(
                num_classes, -1, head, members or [family(num_classes, hidden, head=head)]
            )
        model.log_slope.fill_(math.log(trial.slope))
        model.centre.fill_(centre)
        return model

    outcomes: list[Outcome] = []
    for hidden in trial.track(architectures, method):
        models, losses = _train_folds(trial, [make(hidden) for _ in range(trial.folds)], summary)
        joined = make(hidden, [model.members[0] for model in models])
        outcome = Outcome(
            joined, losses, {method: 1.0}, {method: trial.mean(losses)}, {"hidden": list(hidden)}
        )
        outcomes = [min([*outcomes, outcome], key=lambda o: o.candidates[method])]
    return outcomes[0]


def _train_folds(trial: Trial, models: list[Any], summary: Summary) -> tuple[list[Any], Tensor]:
    """All folds stop at one epoch: a choice for each would flatter their held-out loss."""
    optimisers = [
        torch.optim.Adam(m.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY) for m in models
    ]
    best, best_losses, best_epoch = models, torch.full((len(summary),), math.inf), 0
    for epoch in range(_EPOCHS):
        for model, optimiser, (fitted, _) in zip(models, optimisers, trial.splits(), strict=True):
            for rows in fitted[torch.randperm(len(fitted))].split(
                min(max(len(fitted) // _BATCHES_AN_EPOCH, 32), 256)
            ):
                optimiser.zero_grad()
                (_losses(model, summary, rows) @ trial.weights[rows] / len(rows)).backward()
                optimiser.step()
        losses = _held_out_losses(trial, models, summary)
        if trial.mean(losses) < trial.mean(best_losses):
            best, best_losses, best_epoch = copy.deepcopy(models), losses, epoch
        elif epoch - best_epoch >= _PATIENCE:
            break
    return best, best_losses
