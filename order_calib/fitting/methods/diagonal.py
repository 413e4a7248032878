"""DIAG: one increasing function of every logit, served as a table."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.methods.modules import architectures, drawn
from order_calib.fitting.minimise import minimise
from order_calib.fitting.problem import Problem
from order_calib.fitting.segments import Segments
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal, secants

# Unless the paper's ReLU networks are asked for, the integrand is this smooth one.
_SMOOTH = (16,), "tanh"
_PANELS = 512
# The panels reach this many temperatures from a typical top.
_REACH = 200
# They leave out the lowest logits of this share of the rows.
_LEFT_OUT = 0.02
# For float32 to tell the panels apart, they span at least this share of the highest one's level.
_NARROWEST = 2**-10
# A table cannot reach further than this.
_HIGHEST_KNOT = 1e30
_SHORTEST_GAP = 1e-3
_WEIGHT_PENALTY = 1.0
_STEPS = 100
_TOLERANCE = 1e-4


class DiagonalMethod(Method):
    view: Segments

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, Segments.cut(problem))
        self.slope = problem.slope / problem.shrinkage
        knots = (problem.summary.top[:, None] - self.view.depths) * problem.shrinkage
        self.knots = knots.clamp(max=_HIGHEST_KNOT).float()
        highest, lowest = self.knots[:, 0], self.knots[:, -1]
        middle = float(highest.median())
        reach = _REACH / self.slope
        low = max(float(lowest.kthvalue(1 + int(_LEFT_OUT * len(lowest))).values), middle - reach)
        high = min(float(highest.max()), middle + reach)
        self.bounds = min(low, high - 1 / self.slope, high - _NARROWEST * abs(high)), high

    def _new(self, hidden: Sequence[int], activation: str) -> Diagonal:
        return drawn(
            lambda: Diagonal(
                hidden, bounds=self.bounds, panels=_PANELS, slope=self.slope, activation=activation
            ),
            self.problem.generator,
        )

    def fit(self) -> Iterator[Candidate]:
        asked = architectures(self.problem)
        for hidden in asked:
            yield self.candidate("diag", *self._train(hidden, "relu"), hidden=list(hidden))
        if not asked:
            yield self.candidate("diag", *self._train(*_SMOOTH))

    def _train(self, hidden: Sequence[int], activation: str) -> tuple[list[Diagonal], bool]:
        folds = self.folds
        models = [self._new(hidden, activation) for _ in range(folds.count)]
        fitted = [weights.nonzero()[:, 0] for weights in folds.training]
        views = [self.view[rows] for rows in fitted]
        weights = [weight for model in models for weight in model.parameters()]

        def loss(model: Diagonal, view: Segments, rows: Tensor) -> Tensor:
            squares = sum(p.square().sum() for p in model.parameters() if p.ndim > 1)
            nats = view.losses(self.predict(model, rows)) @ folds.weights[rows]
            return nats + _WEIGHT_PENALTY * squares

        def objective(parameters: Tensor) -> tuple[Tensor, Tensor]:
            vector_to_parameters(parameters.flatten(), weights)
            with torch.enable_grad():
                losses = torch.stack(list(map(loss, models, views, fitted)))
                gradients = torch.autograd.grad(losses.sum(), weights)
            return losses.detach(), parameters_to_vector(gradients).view_as(parameters)

        start = parameters_to_vector(weights).view(folds.count, -1)
        curvature = folds.weights.sum() + 2 * _WEIGHT_PENALTY
        found = minimise(objective, start, curvature, _STEPS, _TOLERANCE)
        vector_to_parameters(found.parameters.flatten(), weights)
        return models, found.converged

    def predict(self, model: Diagonal, rows: Tensor) -> Tensor:
        return secants(model, self.knots[rows], self.slope, _SHORTEST_GAP)

    def build(self, parts: Parts) -> FrozenDiagonal:
        result = self._new((), "relu").freeze()
        for share, candidate in parts:
            mean = torch.stack([model.freeze().table for model in candidate.models]).mean(0)
            result.table.copy_(share * mean + (1 - share) * result.table)
        return result
