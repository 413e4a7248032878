"""DIAG: one increasing function of every logit, served as a table."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from order_calib.fitting.cross_validation import Candidate, Part, Trained
from order_calib.fitting.families.modules import architectures, drawn
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise
from order_calib.fitting.segments import Segments
from order_calib.maps.blend import secants
from order_calib.maps.built import built
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal

# Unless the paper's ReLU networks are asked for, the integrand is this smooth one.
_SMOOTH = (16,), "tanh"
_PANELS = 512
# The panels reach this many temperatures from a typical top, and leave out this share of rows.
_REACH, _LEFT_OUT = 200, 0.02
_SHORTEST_GAP = 1e-3
_WEIGHT_PENALTY = 1.0
_STEPS, _TOLERANCE = 100, 1e-4


class Diag(Family):
    view: Segments

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view, self.slope = Segments.cut(problem), problem.slope / problem.shrinkage
        self.knots = ((problem.summary.top[:, None] - self.view.depths) * problem.shrinkage).float()
        highest, lowest = self.knots[:, 0], self.knots[:, -1]
        middle, reach = float(highest.median()), _REACH / self.slope
        low = max(float(lowest.kthvalue(1 + int(_LEFT_OUT * len(lowest))).values), middle - reach)
        high = min(float(highest.max()), middle + reach)
        self.bounds = min(low, high - 1 / self.slope), high

    def _new(self, hidden: Sequence[int], activation: str) -> Diagonal:
        return drawn(
            lambda: Diagonal(
                hidden, bounds=self.bounds, panels=_PANELS, slope=self.slope, activation=activation
            ),
            self.problem.generator,
        )

    def candidates(self) -> Iterable[Candidate]:
        asked = [
            Candidate("diag", (hidden, "relu"), {"hidden": list(hidden)})
            for hidden in architectures(self.problem)
        ]
        return asked or [Candidate("diag", _SMOOTH, {})]

    def train(self, recipe: tuple[Sequence[int], str], folds: Folds) -> Trained:
        models = [self._new(*recipe) for _ in range(folds.count)]
        fitted = [weights.nonzero()[:, 0] for weights in folds.training]
        views = [self.view[rows] for rows in fitted]

        def loss_and_gradient(fold: int, parameters: Tensor) -> tuple[Tensor, Tensor]:
            model, rows = models[fold], fitted[fold]
            vector_to_parameters(parameters, model.parameters())
            with torch.enable_grad():
                squares = sum(p.square().sum() for p in model.parameters() if p.ndim > 1)
                loss = (
                    views[fold].losses(self.predict(model, rows)) @ folds.weights[rows]
                    + _WEIGHT_PENALTY * squares
                )
                return loss.detach(), parameters_to_vector(
                    torch.autograd.grad(loss, list(model.parameters()))
                )

        def objective(parameters: Tensor) -> tuple[Tensor, Tensor]:
            losses, gradients = zip(
                *map(loss_and_gradient, range(folds.count), parameters), strict=True
            )
            return torch.stack(losses), torch.stack(gradients)

        start = torch.stack([parameters_to_vector(model.parameters()) for model in models]).detach()
        found = minimise(
            objective, start, folds.weights.sum() + 2 * _WEIGHT_PENALTY, _STEPS, _TOLERANCE
        )
        for model, parameters in zip(models, found.parameters, strict=True):
            vector_to_parameters(parameters, model.parameters())
        return Trained(models, found.converged)

    def predict(self, model: Diagonal, rows: Tensor) -> Tensor:
        return secants(model, self.knots[rows], self.slope, _SHORTEST_GAP)

    def plain(self) -> FrozenDiagonal:
        return self._new((), "relu").freeze()

    def build(self, parts: Sequence[Part]) -> nn.Module:
        ((share, _, models),), straight = parts, self.plain()
        mean = torch.stack([model.freeze().table for model in models]).mean(0)
        tensors = straight.state_dict() | {"table": share * mean + (1 - share) * straight.table}
        return built(
            lambda: FrozenDiagonal(straight.panels, straight.first_knot, straight.exponent), tensors
        )
