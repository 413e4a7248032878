"""The default for one score, two columns or many labels: `Curves`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.fitting.cross_validation import Candidate, Outcome, Part, Trained
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.pieces import Pieces
from order_calib.fitting.whole_rows import LoneScores
from order_calib.maps.built import built
from order_calib.maps.curves import Curves


class Prior(NamedTuple):
    """Standard deviations. All but the last are of the logarithm of the slope."""

    compression: float  # 1 makes the curve a logarithm far from its centre
    sides: float  # between the two sides of the centre, and of 0 if the sign is kept
    wander: float  # from one piece to the next
    label_slope: float = 0  # of one label, from what all share
    label_offset: float = 0


_LINE, _CURVE = Prior(0, 0, 0), Prior(0.5, 0.4, 0.2)
# How alike the labels are is chosen by cross-validation.
_LABELS = {"alike": (0.08, 0.25), "apart": (0.4, 1.5)}
# The slope and the offset that all labels share are hardly held at all.
_SHARED_SLOPE, _SHARED_OFFSET = 4.0, 6.0
# Where the sign is kept, the curve may have to be almost level between 0 and the centre.
_LEVEL_STRETCH = 2.0
_STEPS, _ROUNDS, _TOLERANCE = 40, 4, 5e-5
# A gain is clear at two standard errors, or at one if it is this share of the loss: a large gain
# often comes from a few very wrong rows, which also make its error large.
_LARGE_GAIN = 0.1


class _Curves(Family):
    """They are fitted on the scores as the start holds them, and are then stretched back."""

    adapts = True
    view: LoneScores

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view, self.start_name = LoneScores.of(problem), problem.start.name
        scores = self.view.scores
        self.held = dataclasses.replace(
            self.view, scores=problem.start.held(scores.abs()).copysign(scores)
        )
        self.num_labels = scores.shape[1]

    def start(self) -> Tensor:
        return self.held.scores * self.problem.start.slope

    def plain(self) -> nn.Module:
        slopes = self.view.scores.new_full((self.num_labels, 1), self.problem.start.slope).double()
        return self._stretched(slopes[0, :0], slopes, torch.zeros_like(slopes[:, 0]))

    def _stretched(self, knots: Tensor, slopes: Tensor, offsets: Tensor) -> Curves:
        _, reach, leak, *_ = self.problem.start
        if leak == 1:
            return _map(knots, slopes, offsets)
        more = torch.cat([knots, knots.new_tensor([-reach, reach])]).unique()
        starts = functional.pad(more, (1, 0), value=-math.inf)
        slopes = _spread(slopes, knots, more) * torch.where(
            (starts < -reach) | (starts >= reach), leak, 1.0
        )
        return _map(
            torch.maximum(more.abs(), reach + (more.abs() - reach) / leak).copysign(more),
            slopes,
            offsets,
        )


class Straight(_Curves):
    """One temperature for every label."""

    learns = adapts = False


class SignKept(_Curves):
    moves_zero: ClassVar[bool] = False

    def fit(self, folds: Folds) -> Outcome:
        self.pieces = Pieces(self.held, folds)
        return super().fit(folds)

    def candidates(self) -> Iterable[Candidate]:
        for name, prior in [("line", _LINE), ("curve", _CURVE)]:
            if self.num_labels > 1:
                for labels, (slope, offset) in _LABELS.items():
                    yield Candidate(
                        name,
                        prior._replace(label_slope=slope, label_offset=offset),
                        {"labels": labels},
                    )
            elif prior.wander or self.moves_zero:
                yield Candidate(name, prior, {})

    def _shapes(self, prior: Prior) -> tuple[Tensor, Tensor]:
        """What each standard normal parameter adds to the pieces' log-slopes and to the offset: for
        those that the labels share, and for each label's own."""
        places, ones = self.pieces.places, torch.ones_like(self.pieces.places)
        outward = (places[None] * places[:, None].sign() >= places[:, None].abs()).double()
        bends = [
            -prior.compression * places.cosh().log(),
            prior.sides * places.sign() / 2,
            *(prior.wander * outward),
        ]
        if not self.moves_zero:
            bends += [_LEVEL_STRETCH * self.pieces.between, prior.sides * self.pieces.signs / 2]

        def with_offset(rows: list[Tensor], offset: float) -> Tensor:
            shapes = torch.block_diag(torch.stack(rows), ones[:1] * offset * self.moves_zero)
            return shapes[shapes.any(1)]

        own = [prior.label_slope * row for row in (ones, *bends[:2], *bends[len(places) + 2 :])]
        return with_offset([_SHARED_SLOPE * ones, *bends], _SHARED_OFFSET), with_offset(
            own, prior.label_offset
        )

    def train(self, recipe: Prior, folds: Folds) -> Trained:
        pieces, (shared, own) = self.pieces, self._shapes(recipe)
        ramps = pieces.ramps(pieces.grid, pieces.centre if self.moves_zero else 0.0)
        offset = pieces.log_odds * self.moves_zero

        def model(parameters: Tensor) -> tuple[Tensor, Tensor]:
            labels = parameters[:, len(shared) :].unflatten(1, (self.num_labels, len(own)))
            sums = (parameters[:, : len(shared)] @ shared)[:, None] + labels @ own
            return sums[..., :-1].exp() / pieces.unit, sums[..., -1:] + offset

        def losses(parameters: Tensor) -> Iterator[Tensor]:
            slopes, offsets = model(parameters)
            heights = slopes @ ramps.T + offsets
            loss = (
                functional.softplus(heights) * pieces.negatives
                + functional.softplus(-heights) * pieces.positives
            )
            yield loss.sum((1, 2)) + parameters.square().sum(1) / 2

        def curvature(parameters: Tensor) -> Tensor:
            slopes, offsets = model(parameters)
            p = (slopes @ ramps.T + offsets).sigmoid()
            spread = p * (1 - p) * (pieces.negatives + pieces.positives)

            def along(shapes: Tensor) -> Tensor:
                moves = (slopes[:, :, None] * shapes[:, :-1]) @ ramps.T + shapes[:, -1:]
                return (moves.square() * spread[:, :, None]).sum(-1)

            by_shared = torch.cat([along(shape[None]).sum(1) for shape in shared], 1)
            return 1 + torch.cat([by_shared, along(own).flatten(1)], 1)

        # The curvature changes as the curve steepens, so it is measured again now and then.
        parameters = ramps.new_zeros(folds.count, len(shared) + self.num_labels * len(own))
        for _ in range(_ROUNDS):
            parameters, converged, steps = minimise(
                with_gradient(losses), parameters, curvature(parameters), _STEPS, _TOLERANCE
            )
            if steps < _STEPS / 2:
                break
        slopes, offsets = model(parameters)
        if self.moves_zero:
            offsets = offsets + slopes @ pieces.ramps(ramps.new_zeros(1), pieces.centre).T
        return Trained(list(zip(slopes, offsets[..., 0], strict=True)), converged)

    def predict(self, model: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return self.pieces.heights(*model, rows)

    def _blended(self, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
        rest = max(1 - sum(part.share for part in parts), 0.0)
        slopes = self.pieces.places.new_full(
            (self.num_labels, len(self.pieces.places)), self.problem.start.slope * round(rest, 9)
        )
        offsets = torch.zeros_like(slopes[:, 0])
        for part in parts:
            for more_slopes, more_offsets in part.models:
                slopes += more_slopes * (part.share / len(part.models))
                offsets += more_offsets * (part.share / len(part.models))
        return slopes, offsets

    def build(self, parts: Sequence[Part]) -> nn.Module:
        return self._stretched(self.pieces.knots, *self._blended(parts))


class ZeroMoved(SignKept):
    moves_zero = True
    keeps_order = False


class Either(_Curves):
    """Keeps the sign or moves the zero, as `keep_predictions` says or else as the folds do."""

    def fit(self, folds: Folds) -> Outcome:
        keep = self.problem.settings.keep_predictions
        if keep is False:
            return ZeroMoved(self.problem).fit(folds)
        kept = SignKept(self.problem).fit(folds)
        if keep or not self.problem.lone_scores:
            return kept
        guarded = dataclasses.replace(self.problem.settings, guard=True)
        moved = ZeroMoved(dataclasses.replace(self.problem, settings=guarded)).fit(folds)
        before, after = (self.view.losses_by_label(outcome.outputs).T for outcome in (kept, moved))
        # The gain must come from the offset, and not from what else the two fits do differently.
        assert isinstance(moved.map, Curves)
        unmoved = self.view.losses_by_label(moved.outputs - moved.map.offsets).T
        moves = _is_clear(folds, before, after) & _is_clear(folds, unmoved, after)
        # A rare label cannot show a clear gain alone, so the rest are judged together.
        if all(_is_clear(folds, t[~moves].sum(0), after[~moves].sum(0)) for t in (before, unmoved)):
            return moved
        if moved.keeps_order or not moves.any():
            return kept
        return moved._replace(
            map=_by_label(moves, moved.map, kept.map),
            outputs=torch.where(moves, moved.outputs, kept.outputs),
            converged=kept.converged and moved.converged,
        )


def _is_clear(folds: Folds, before: Tensor, after: Tensor) -> Tensor:
    gain, loss = folds.gain(folds.totals(before - after)), folds.gain(folds.totals(before)).mean
    return (gain.at_least() > 0) | ((gain.at_least(1 / 2) > 0) & (gain.mean > _LARGE_GAIN * loss))


def _by_label(chosen: Tensor, ours: nn.Module, others: nn.Module) -> nn.Module:
    """Every knot of `others` is one of `ours`."""
    assert isinstance(ours, Curves) and isinstance(others, Curves)
    logs = torch.where(
        chosen[:, None], ours.log_slopes, _spread(others.log_slopes, others.knots, ours.knots)
    )
    return _map(
        ours.knots, logs.detach().double().exp(), torch.where(chosen, ours.offsets, others.offsets)
    )


def _spread(by_piece: Tensor, knots: Tensor, more_knots: Tensor) -> Tensor:
    """What each piece has, for the smaller pieces between `more_knots`."""
    return by_piece[
        :, functional.pad(torch.bucketize(more_knots, knots.contiguous(), right=True), (1, 0))
    ]


def _map(knots: Tensor, slopes: Tensor, offsets: Tensor) -> Curves:
    tensors = {"knots": knots, "log_slopes": slopes.log(), "offsets": offsets}
    return built(
        lambda: Curves(len(offsets), len(knots)),
        {name: t.float().clone() for name, t in tensors.items()},
    )
