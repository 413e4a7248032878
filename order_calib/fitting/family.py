"""What the cross-validation needs of a family of maps."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from order_calib import checks
from order_calib.fitting.cross_validation import Candidate, Outcome, Part, Trained, cross_validate
from order_calib.fitting.folds import Folds
from order_calib.fitting.start import Start
from order_calib.fitting.summary import EXACT_RANKS, Summary
from order_calib.nn.diagonal import Temperature
from order_calib.nn.layers import Hidden

# Wider rows get a head, and are refused by the methods whose size is their square.
MAX_SORTED = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `fit` that reach a family."""

    keep_predictions: bool | None
    head: int | None
    hidden: Hidden | None
    protocol: str | None
    penalty: float | None
    guard: bool
    progress: bool | None


@dataclasses.dataclass(frozen=True)
class Problem:
    summary: Summary
    num_classes: int
    # Whether each score stands alone: one a row, or one a label.
    lone_scores: bool
    slope: float  # of temperature scaling
    # A map that takes -65504 for the mask level is given the logits times this.
    shrinkage: float
    weights: Tensor  # see `Folds`
    start: Start  # for the families that adapt
    settings: Settings
    generator: torch.Generator

    @property
    def head(self) -> int | None:
        head = self.settings.head or (EXACT_RANKS if self.num_classes > MAX_SORTED else None)
        return int(head) if head is not None and head < self.num_classes else None


class View(Protocol):
    """The labelled rows, as some families see them. Outputs have the rows on their first axis."""

    def scaled(self, factor: float) -> Tensor:
        """The outputs of temperature scaling, with its slope times `factor`."""

    def losses(self, outputs: Tensor) -> Tensor:
        """Each row's NLL."""

    def grades(self, outputs: Tensor, weights: Tensor) -> dict[str, float]:
        """The "nll", "brier" and "ece"."""


class Family:
    """Maps that can be averaged: over folds, over candidates, and with their start.

    A weighted mean of outputs must be the output of the same mean of maps.
    """

    learns: ClassVar[bool] = True  # more than the temperature
    adapts: ClassVar[bool] = False  # its start to zeros, stand-ins and heavy tails
    keeps_order: ClassVar[bool] = True
    needs_whole_rows: ClassVar[bool] = False
    most_classes: ClassVar[int] = checks.MAX_CLASSES
    # Whether each candidate is bolder than the last, so that one that is far worse ends the search.
    ever_bolder: ClassVar[bool] = False

    view: View
    start_name = "temperature"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def start(self) -> Tensor:
        """The outputs that the blend shrinks toward."""
        return self.view.scaled(1)

    def viewed(self, outputs: Tensor) -> Tensor:
        """The view's outputs for the family's own, where those differ."""
        return outputs

    def losses(self, outputs: Tensor) -> Tensor:
        return self.view.losses(self.viewed(outputs))

    def candidates(self) -> Iterable[Candidate]:
        return []

    def train(self, recipe: Any, folds: Folds) -> Trained:
        raise NotImplementedError

    def predict(self, model: Any, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self, parts: Sequence[Part]) -> nn.Module:
        """The map that is served. The share that `parts` leave goes to the start."""
        raise NotImplementedError

    def plain(self) -> nn.Module:
        """The start alone."""
        return Temperature(temperature=self.problem.shrinkage / self.problem.slope).float()

    def fit(self, folds: Folds) -> Outcome:
        return cross_validate(self, folds)
