"""The baselines that are linear in the logits: vector and matrix scaling, and Dirichlet's."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from torch import Tensor, nn

from order_calib.fitting.cross_validation import Candidate, Part, Trained
from order_calib.fitting.families.linear import LinearFit
from order_calib.fitting.family import MAX_SORTED, Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.baselines import Affine, own_log_probabilities
from order_calib.maps.built import built

PENALTIES = (1e5, 1e4, 1e3, 1e2, 1e1, 1.0)
# A logit is a few units, so a weight of the matrix costs more than a bias. The diagonal is pulled
# only to its own mean, and as gently as a bias: that bounds a class with no rows.
_BIAS_PENALTY = 1 / 25
_TOLERANCE = 2e-5


class Vector(Family):
    kind: ClassVar[str] = "vector"
    full: ClassVar[bool] = False
    keeps_order, needs_whole_rows, ever_bolder = False, True, True
    view: WholeRows

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view = WholeRows.of(problem)
        seen = self.seen()
        self.linear = LinearFit(self.view, seen, seen, self.full)

    def seen(self) -> Tensor:
        return self.view.tempered

    def start(self) -> Tensor:
        return self.linear.base

    def candidates(self) -> Iterable[Candidate]:
        given = self.problem.settings.penalty
        return [
            Candidate(self.kind, penalty, {"penalty": penalty})
            for penalty in (PENALTIES if given is None else [given])
        ]

    def train(self, recipe: float, folds: Folds) -> Trained:
        return self.linear.train(
            folds, 2 * recipe * _BIAS_PENALTY, 2 * recipe * _BIAS_PENALTY, 2 * recipe, _TOLERANCE
        )

    def predict(self, model: Tensor, rows: Tensor) -> Tensor:
        return self.linear.predict(model, rows)

    def build(self, parts: Sequence[Part]) -> nn.Module:
        bias, diagonal, common, mixing = self.linear.mean(parts)
        tensors = {
            "log_slope": bias.new_tensor(math.log(self.view.slope)),
            "bias": bias,
            "diagonal": diagonal + common,
        }
        return built(
            lambda: Affine(len(bias), -1, self.kind),
            tensors | ({"mixing": mixing} if self.full else {}),
        )


class Matrix(Vector):
    kind, full, most_classes = "matrix", True, MAX_SORTED


class Dirichlet(Matrix):
    kind = "dirichlet"

    def seen(self) -> Tensor:
        return own_log_probabilities(self.view.tempered, self.view.slope)
