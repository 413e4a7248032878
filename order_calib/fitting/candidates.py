"""The default fit: cross-validates small models on the segments, and blends them.

The penalties were chosen by held-out NLL inside calibration sets. Each is divided by the number of
rows, as a prior would be, so the models grow bolder with more data.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.fitting.blend import Blend, RankNetwork, secants
from order_calib.fitting.segments import Segments
from order_calib.fitting.validation import Outcome, Trial
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal

DEFAULT_HIDDEN = (16,)
_STEPS, _BLEND_STEPS = 45, 25
_PANELS = 512
_MAX_SLOTS = 512
# A candidate with less of the blend than this is not worth serving.
_LEAST_SHARE = 0.02


class DiagonalCandidate(nn.Module):
    def __init__(self, hidden: Sequence[int], bounds: tuple[float, float], slope: float) -> None:
        super().__init__()
        activation = "tanh" if tuple(hidden) == DEFAULT_HIDDEN else "relu"
        self.diagonal = Diagonal(
            hidden, bounds=bounds, panels=_PANELS, slope=slope, activation=activation
        )

    def forward(self, knots: Tensor, features: Tensor, leaders: Tensor) -> Tensor:
        return secants(self.diagonal, knots, self.diagonal.slope)


def _penalty(model: nn.Module) -> Tensor:
    if isinstance(model, RankNetwork):
        weights = model.first.square().sum() + model.last.square().sum()
        if not model.num_slots:
            return 12 * weights + model.last_bias.square().sum()
        # With few classes, each has many rows, and can be trusted further.
        slots = min(model.num_slots, 100)
        shifts = slots / 4 * model.first_shifts.square().sum()
        shifts = shifts + 1.5 * slots**0.5 * model.last_shifts.square().sum()
        return min(2 + slots / 2, 12) * weights + model.last_bias.square().sum() + shifts
    squares = [p.square().sum() for name, p in model.named_parameters() if name.endswith("weight")]
    return torch.stack(squares).sum()


def _bounds(rows: Segments, slope: float) -> tuple[float, float]:
    """The range for DIAG's panels, which a few logits that are far out must not stretch."""
    highest, lowest = rows.knots[:, 0], rows.knots[:, -1]
    middle, reach = float(highest.median()), 200 / slope
    low = max(float(lowest.kthvalue(1 + len(lowest) // 50).values), middle - reach)
    high = min(float(highest.max()), middle + reach)
    return min(low, high - 1 / slope), high


def _straight(bounds: tuple[float, float], slope: float) -> FrozenDiagonal:
    return Diagonal((), bounds=bounds, panels=_PANELS, slope=slope).freeze()


def straight_diagonal(rows: Segments, slope: float) -> FrozenDiagonal:
    """Temperature scaling, in the form that DIAG's fit returns."""
    return _straight(_bounds(rows, slope), slope)


def _maker(
    name: str, rows: Segments, blend: Blend, slope: float, hidden: Sequence[int]
) -> Callable[[], nn.Module]:
    if name == "diag":
        bounds = _bounds(rows, slope)
        return lambda: DiagonalCandidate(hidden, bounds, slope)

    # The classes that lead most often get a slot each, and the rest share the last one.
    slots = min(blend.num_classes, _MAX_SLOTS) if name == "op" else 0
    frequency = rows.leaders.flatten().bincount(minlength=blend.num_classes)
    slot_of_class = frequency.argsort(descending=True, stable=True).argsort().clamp(max=slots - 1)

    def make() -> nn.Module:
        network = RankNetwork(
            blend.num_knots - 1, blend.num_features, *DEFAULT_HIDDEN, blend.num_classes, slots
        )
        if slots:
            network.slot_of_class = slot_of_class
        return network

    return make


def _slopes(model: nn.Module, rows: Segments) -> Tensor:
    return model(rows.knots, rows.features, rows.leaders)


def _train(trial: Trial, model: nn.Module, rows: Segments) -> None:
    chunks, total = rows.chunks(), float(rows.weights.sum())

    def terms() -> Iterator[Tensor]:
        for chunk in chunks:
            loss = chunk.losses(_slopes(model, chunk)) @ chunk.weights
            yield (loss + _penalty(model) if chunk is chunks[0] else loss) / total

    trial.minimise(model.parameters(), terms, _STEPS)


def _cross_validate(
    trial: Trial, name: str, make: Callable[[], nn.Module], rows: Segments
) -> tuple[list[Any], Tensor]:
    """Each fold's model, and each row's slopes under the model that did not see it."""
    models, slopes = [], torch.empty_like(rows.knots[:, 1:])
    for fitted, held in trial.track(trial.splits(), name, trial.folds):
        models.append(make())
        _train(trial, models[-1], rows[fitted])
        with torch.no_grad():
            slopes[held] = _slopes(models[-1], rows[held])
    return models, slopes


def _fit_shares(trial: Trial, rows: Segments, slopes: Tensor) -> Tensor:
    """The convex weights over the first axis of `slopes` with the lowest loss."""
    scores = torch.zeros(len(slopes), requires_grad=True)
    chunks = rows.chunks()
    parts = [part.contiguous() for part in slopes.split([len(chunk.gaps) for chunk in chunks], 1)]

    def terms() -> Iterator[Tensor]:
        for chunk, part in zip(chunks, parts, strict=True):
            yield chunk.losses(torch.tensordot(scores.softmax(0), part, 1)) @ chunk.weights

    trial.minimise([scores], terms, _BLEND_STEPS, tolerance=1e-5)
    shares = scores.detach().softmax(0)
    shares = torch.where(shares < _LEAST_SHARE, 0.0, shares)
    return shares / shares.sum()


def fit_blend(
    trial: Trial,
    rows: Segments,
    blend: Blend,
    names: Sequence[str],
    architectures: Sequence[Sequence[int]],
    guard: bool,
) -> Outcome:
    """Blends the candidates with the temperature. Without `guard`, a lone one stays pure."""
    slopes, models, settings = {"temperature": torch.ones_like(rows.knots[:, 1:])}, {}, {}
    scores = {"temperature": trial.mean(rows.losses(slopes["temperature"]))}
    for name in names:
        for hidden in architectures:
            folds, held_out = _cross_validate(
                trial, name, _maker(name, rows, blend, trial.slope, hidden), rows
            )
            score = trial.mean(rows.losses(held_out))
            if score < scores.get(name, math.inf):
                slopes[name], models[name], scores[name] = held_out, folds, score
                settings = {} if hidden == DEFAULT_HIDDEN else {"hidden": list(hidden)}

    stacked = torch.stack(list(slopes.values()))
    if guard or len(names) > 1:
        # The shares are fitted too, so each row is scored under those of the other folds.
        mixed, shares = torch.empty_like(stacked[0]), _fit_shares(trial, rows, stacked)
        for fitted, held in trial.splits():
            mixed[held] = torch.tensordot(
                _fit_shares(trial, rows[fitted], stacked[:, fitted]), stacked[:, held], 1
            )
    else:
        mixed, shares = stacked[-1], torch.eye(len(stacked))[-1]
    weights = dict(zip(slopes, shares.tolist(), strict=True))
    return Outcome(
        _assemble(blend, models, weights, list(names) == ["diag"]),
        rows.losses(mixed),
        weights,
        scores,
        settings,
    )


def _assemble(
    empty: Blend, models: dict[str, list[Any]], weights: dict[str, float], only_diagonal: bool
) -> nn.Module:
    if only_diagonal and "diag" in models:
        return _freeze(models["diag"], weights["diag"])
    used = [name for name in models if weights[name]]
    diagonal = _freeze(models["diag"], 1.0) if "diag" in used else None
    networks = [RankNetwork.average(models[name]) for name in used if name != "diag"]
    blend = Blend(
        empty.num_classes, -1, empty.head, empty.num_knots if used else 0, diagonal, networks
    )
    for name, _ in list(blend.named_buffers(recurse=False)):
        setattr(blend, name, getattr(empty, name))
    if used:
        blend.shares = torch.tensor([weights[name] for name in ["temperature", *used]])
    return blend


def _freeze(folds: Sequence[DiagonalCandidate], share: float) -> FrozenDiagonal:
    """The folds' mean table, with the rest of the weight on the temperature's."""
    straight = _straight(folds[0].diagonal.bounds, folds[0].diagonal.slope)
    mean = sum(fold.diagonal.freeze().table for fold in folds) / len(folds)
    straight.table = share * mean + (1 - share) * straight.table
    return straight
