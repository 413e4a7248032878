"""The default for one score, two columns or many labels: `Curves`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.method import Candidate, Method, Parts, start_share
from order_calib.fitting.methods.pieces import Pieces
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.problem import Problem
from order_calib.fitting.whole_rows import LoneScores
from order_calib.maps.built import built
from order_calib.maps.curves import Curves


class CurvePrior(NamedTuple):
    """Standard deviations. All but the last are of the logarithm of the slope."""

    compression: float  # 1 makes the curve a logarithm far from its centre
    sides: float  # between the two sides of the centre, and of 0 if the sign is kept
    wander: float  # from one piece to the next
    label_slope: float = 0  # of one label, from what all share
    label_offset: float = 0


_LINE = CurvePrior(0, 0, 0)
_CURVE = CurvePrior(0.5, 0.4, 0.2)
# A label's own slope and offset. Cross-validation chooses how alike the labels are.
_LABELS = {"alike": (0.08, 0.25), "apart": (0.4, 1.5)}
# The slope and the offset that all labels share are hardly held at all.
_SHARED_SLOPE = 4.0
_SHARED_OFFSET = 6.0
# Where the sign is kept, the curve may have to be almost level between 0 and the centre.
_LEVEL_STRETCH = 2.0
# Training takes up to so many rounds, of so many steps.
_ROUNDS = 4
_STEPS = 40
_TOLERANCE = 5e-5


class StraightMethod(Method):
    """The start alone. Curves are fitted on the scores as it holds them, and stretched back."""

    view: LoneScores

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, LoneScores(problem))
        self.held = problem.start.held(self.view.scores.abs()).copysign(self.view.scores)
        self.start = self.held * problem.start.slope
        self.start_name = problem.start.name
        self.num_labels = self.held.shape[1]

    def build(self, parts: Parts) -> Curves:
        slopes = self.held.new_full((self.num_labels, 1), self.problem.start.slope).double()
        return self._stretched(slopes.new_zeros(0), slopes, slopes.new_zeros(self.num_labels))

    def _stretched(self, knots: Tensor, slopes: Tensor, offsets: Tensor) -> Curves:
        reach = self.problem.start.reach
        leak = self.problem.start.leak
        if leak < 1:
            more = torch.cat([knots, knots.new_tensor([-reach, reach])]).unique()
            starts = functional.pad(more, (1, 0), value=-math.inf)
            slopes = slopes[:, torch.bucketize(starts, knots.contiguous(), right=True)]
            slopes = slopes * torch.where((starts < -reach) | (starts >= reach), leak, 1.0)
            knots = torch.maximum(more.abs(), reach + (more.abs() - reach) / leak).copysign(more)
        tensors = {"knots": knots, "log_slopes": slopes.log(), "offsets": offsets}
        tensors = {name: t.float().clone() for name, t in tensors.items()}
        return built(lambda: Curves(self.num_labels, len(knots)), tensors)


class CurvesMethod(StraightMethod):
    """If 0 may move, the start is a fitted line. A last model after the folds' sees every row."""

    def __init__(self, problem: Problem, moves_zero: bool) -> None:
        super().__init__(problem)
        self.moves_zero = moves_zero
        self.pieces = Pieces(self.held.double(), self.view, self.folds)
        self.line = None
        if moves_zero:
            self.line = min(self._candidates("line", _LINE), key=lambda line: line.loss)
            self.start = self.line.outputs
            self.start_name = "line"

    def fit(self) -> Iterator[Candidate]:
        if self.num_labels > 1 and not self.moves_zero:
            yield from self._candidates("line", _LINE)
        yield from self._candidates("curve", _CURVE)

    def _candidates(self, name: str, prior: CurvePrior) -> Iterator[Candidate]:
        if self.num_labels == 1:
            yield self.candidate(name, *self._train(prior))
            return
        for labels, (slope, offset) in _LABELS.items():
            trained = self._train(prior._replace(label_slope=slope, label_offset=offset))
            yield self.candidate(name, *trained, labels=labels)

    def _shapes(self, prior: CurvePrior) -> tuple[Tensor, Tensor]:
        """What each standard normal parameter adds to the pieces' log-slopes and to the offset: for
        those that the labels share, and for each label's own."""
        places = self.pieces.places
        ones = torch.ones_like(places)
        bends = [-prior.compression * places.cosh().log(), prior.sides * places.sign() / 2]
        # Each piece can wander, and takes along those that lie further from the centre.
        outward = (places[None] * places[:, None].sign() >= places[:, None].abs()).double()
        near_zero = []
        if not self.moves_zero:
            near_zero = [_LEVEL_STRETCH * self.pieces.between, prior.sides * self.pieces.signs / 2]

        def with_offset(rows: list[Tensor], offset: float) -> Tensor:
            shapes = torch.block_diag(torch.stack(rows), ones[:1] * offset * self.moves_zero)
            return shapes[shapes.any(1)]

        shared = [_SHARED_SLOPE * ones, *bends, *(prior.wander * outward), *near_zero]
        own = [prior.label_slope * row for row in (ones, *bends, *near_zero)]
        return with_offset(shared, _SHARED_OFFSET), with_offset(own, prior.label_offset)

    def _train(self, prior: CurvePrior) -> tuple[list[Any], bool]:
        pieces = self.pieces
        shared, own = self._shapes(prior)
        ramps = pieces.ramps(pieces.grid, pieces.centre if self.moves_zero else 0.0)
        offset = pieces.log_odds * self.moves_zero

        def model(parameters: Tensor) -> tuple[Tensor, Tensor]:
            labels = parameters[:, len(shared) :].unflatten(1, (self.num_labels, len(own)))
            sums = (parameters[:, : len(shared)] @ shared)[:, None] + labels @ own
            return sums[..., :-1].exp() / pieces.unit, sums[..., -1:] + offset

        def losses(parameters: Tensor) -> Iterator[Tensor]:
            slopes, offsets = model(parameters)
            heights = slopes @ ramps.T + offsets
            loss = functional.softplus(heights) * pieces.counts - heights * pieces.positives
            yield loss.sum((1, 2)) + parameters.square().sum(1) / 2

        def curvature(parameters: Tensor) -> Tensor:
            slopes, offsets = model(parameters)
            p = (slopes @ ramps.T + offsets).sigmoid()
            spread = p * (1 - p) * pieces.counts

            def along(shapes: Tensor) -> Tensor:
                moves = (slopes[:, :, None] * shapes[:, :-1]) @ ramps.T + shapes[:, -1:]
                return (moves.square() * spread[:, :, None]).sum(-1)

            by_shared = torch.cat([along(shape[None]).sum(1) for shape in shared], 1)
            return 1 + torch.cat([by_shared, along(own).flatten(1)], 1)

        # The curvature changes as the curve steepens, so it is measured again now and then.
        parameters = ramps.new_zeros(self.folds.count + 1, len(shared) + self.num_labels * len(own))
        for _ in range(_ROUNDS):
            parameters, converged, steps = minimise(
                with_gradient(losses), parameters, curvature(parameters), _STEPS, _TOLERANCE
            )
            if steps < _STEPS / 2:
                break
        slopes, offsets = model(parameters)
        if self.moves_zero:
            offsets = offsets + slopes @ pieces.ramps(ramps.new_zeros(1), pieces.centre).T
        return list(zip(slopes, offsets[..., 0], strict=True)), converged

    def predict(self, model: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return self.pieces.heights(*model, rows)

    def build(self, parts: Parts) -> Curves:
        if not (parts or self.line):
            return super().build(parts)
        start = self.pieces.places.new_tensor([self.problem.start.slope, 0])
        if self.line:
            start = self.line.models[-1]
        slopes, offsets = (start_share(parts) * t for t in start)
        for share, candidate in parts:
            more_slopes, more_offsets = candidate.models[-1]
            slopes = slopes + share * more_slopes
            offsets = offsets + share * more_offsets
        return self._stretched(self.pieces.knots, slopes, offsets)
