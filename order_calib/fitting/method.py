"""What every method is: a fit and a prediction."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.fitting.problem import Problem
from order_calib.maps.rank_slopes import tempering
from order_calib.nn.served import Map


class Forecast(NamedTuple):
    """A map's results for (rows, choices). A row makes one choice, or one for each label."""

    logits: Tensor  # of the likeliest classes. In wide rows, the last stands for all the rest
    classes: Tensor  # of those, numbered through all choices. The rest have the next number
    labels: Tensor  # as places in `logits`
    known: Tensor  # whether the choice has a label

    @classmethod
    def leading(cls, logs: Tensor, classes: Tensor, problem: Problem) -> "Forecast":
        """From the log-probabilities of each row's likeliest classes."""
        rest = (1 - logs.exp().sum(1, keepdim=True)).clamp(min=torch.finfo(logs.dtype).eps).log()
        matches = functional.pad(classes == problem.summary.labels[:, None], (0, 1), value=True)
        classes = functional.pad(classes.long(), (0, 1), value=problem.num_classes)
        fields = torch.cat([logs, rest], 1), classes, matches.byte().argmax(1), matches[:, -1]
        return cls._make(field[:, None] for field in fields)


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
    """Of the candidates with one name, the best goes on to be shrunk."""

    name: str
    models: Sequence[Any]  # one for each fold
    converged: bool
    settings: dict[str, Any]  # for the report
    outputs: Tensor  # for each row, under the model that did not see it
    loss: float


# Candidates with their shares. What they leave goes to the start.
Parts = Sequence[tuple[float, Candidate]]


def start_share(parts: Parts) -> float:
    """Rounding makes 1 - 0.6 - 0.4 a plain 0."""
    return round(abs(1 - sum(share for share, _ in parts)), 9)


class Method:
    """Maps that can be averaged: a weighted mean of outputs is the output of that mean of maps.

    This class itself has no candidates, and is temperature scaling.

    Attributes:
        start: The outputs that the candidates are shrunk toward.
    """

    start_name = "temperature"

    def __init__(self, problem: Problem, view: View) -> None:
        self.problem = problem
        self.folds = problem.folds
        self.view = view
        self.start = view.scaled(1)

    def fit(self) -> Iterator[Candidate]:
        return iter(())

    def predict(self, model: Any, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self, parts: Parts) -> Map:
        return tempering(self.problem.num_classes, self.problem.slope)

    def candidate(
        self, name: str, models: Sequence[Any], converged: bool, **settings: Any
    ) -> Candidate:
        outputs = self.folds.held_out(models, self.predict)
        loss = self.folds.mean(self.view.losses(outputs))
        return Candidate(name, models, converged, settings, outputs, loss)
