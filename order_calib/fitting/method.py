"""What every method is: a fit and a prediction."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from order_calib.fitting.bias import Forecast
from order_calib.fitting.problem import Problem
from order_calib.nn.served import Map


class View(Protocol):
    """The labelled rows, as a method sees them. Outputs have the rows on their first axis."""

    def scaled(self, factor: float) -> Tensor:
        """The outputs of temperature scaling, with its slope times `factor`."""

    def losses(self, outputs: Tensor) -> Tensor:
        """Each row's NLL."""

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        """The "nll", "brier" and "ece"."""

    def forecast(self, outputs: Tensor) -> Forecast: ...


class Candidate(NamedTuple):
    """Of the candidates with one name, the best goes on to the blend."""

    name: str
    models: Sequence[Any]  # one for each fold
    converged: bool
    settings: dict[str, Any]  # for the report
    outputs: Tensor  # for each row, under the model that did not see it
    loss: float


# Candidates with their shares. What they leave goes to the start.
Parts = Sequence[tuple[float, Candidate]]


class Method:
    """Maps that can be averaged: a weighted mean of outputs is the output of that mean of maps.

    Attributes:
        start: The outputs that the candidates are shrunk toward.
    """

    start_name = "temperature"

    def __init__(self, problem: Problem, view: View) -> None:
        self.problem, self.folds, self.view = problem, problem.folds, view
        self.start = view.scaled(1)

    def fit(self) -> Iterator[Candidate]:
        return iter(())

    def predict(self, model: Any, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self, parts: Parts) -> Map:
        raise NotImplementedError

    def candidate(
        self, name: str, models: Sequence[Any], converged: bool, **settings: Any
    ) -> Candidate:
        outputs = self.folds.held_out(models, self.predict)
        loss = self.folds.mean(self.view.losses(outputs))
        return Candidate(name, models, converged, settings, outputs, loss)
