"""Measures how much rows err together: their design effect, as survey statisticians call it.

If rows are joined into lots, the squares of the lots' summed errors come to as much as those of the
rows' own errors, when the rows are independent. For m copies of each row they come to m times that.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.data.arrays import joined
from order_calib.data.independence.traits import Traits
from order_calib.data.reader import Batch

# A first axis with fewer entries would leave too little to deal into folds, or to resample.
FEWEST_EXAMPLES = 10
# Neighbours are joined into so many runs, and then into twice as many, and so on down to pairs.
_FEWEST_RUNS = 20
# An effect is shrunk to none at this many of its standard errors, and hardly at all far beyond.
_NOISE = 3.0
# Of several ways to join rows, the one with the highest effect less so many standard errors counts.
_DOUBT = 2.0
# An effect that is nearer to 1 changes nothing that matters.
_LEAST_EXCESS = 0.1
# Errors whose squares add up to less are all 0, but for rounding.
_NO_VARIANCE = 1e-20


class Examples(NamedTuple):
    """Attributes:
    numbers: Each row's example, from 0 with no gap: its group, or else the row alone.
    shared: How many of those examples tell as much as an independent one.
    joined_by: What showed that rows belong together: "groups", "the first axis", "copies" or
        "runs of neighbours".
    worth: For each row, its weight as a number of independent rows.
    equal: A number for each row, which equal rows share.
    """

    numbers: Tensor
    shared: float
    joined_by: tuple[str, ...]
    worth: Tensor
    equal: Tensor

    @property
    def total(self) -> int:
        return max(round((int(self.numbers.max()) + 1) / self.shared), 1)


class _Effect(NamedTuple):
    at_least: float  # the size, less its doubt
    size: float
    cause: str


_NONE = _Effect(1.0, 1.0, "")


def find_examples(traits: Traits, grouped_by: str | None) -> Examples:
    """The rows must stand in the order that they came in. See `Batch.grouped_by`."""
    traits = traits.ranked()
    weights = traits.weight
    rows = torch.arange(len(weights), device="cpu")
    surprises = traits.surprises(traits.prediction)
    # Uneven weights cost as much as they fall on the rows that tell most.
    told = surprises.square() + torch.finfo(torch.float32).eps
    worth = weights * (weights @ told) / (weights.square() @ told)
    errors = surprises * weights
    equal = traits.equal_rows()

    names, groups = traits.group.unique(return_inverse=True)
    if grouped_by and (grouped_by == "groups" or len(names) >= FEWEST_EXAMPLES):
        joined_by = (grouped_by,) if len(names) < len(rows) else ()
        return Examples(groups, 1.0, joined_by, worth / design_effect(errors, groups), equal)

    # Rows that were only sorted, by prediction or by label, are alike in one of these two alone.
    by_label = traits.surprises(traits.label) * weights
    runs = min(_of_runs(errors, rows), _of_runs(by_label, rows))
    _, size, cause = max(runs, _effect(errors, equal, "copies"))
    return Examples(rows, size, (cause,) if size > 1 else (), worth / size, equal)


def _of_runs(errors: Tensor, rows: Tensor) -> _Effect:
    found = _NONE
    runs = _FEWEST_RUNS
    while 2 * runs <= len(rows):
        found = max(found, _effect(errors, rows * runs // len(rows), "runs of neighbours"))
        runs *= 2
    return found


def _effect(errors: Tensor, lots: Tensor, cause: str) -> _Effect:
    squares = errors.square()
    total = float(squares.sum())
    if total < _NO_VARIANCE:
        return _NONE
    excess = float(lots.bincount(errors).square().sum()) / total - 1
    # The standard error of that excess, if the rows are independent.
    pairs = lots.bincount(squares).square().sum() - squares.square().sum()
    error = math.sqrt(2 * pairs.clamp(min=0)) / total
    if not error or excess <= max(_NOISE * error, _LEAST_EXCESS):
        return _NONE
    size = 1 + excess - (_NOISE * error) ** 2 / excess
    return _Effect(1 + (size - 1) / (1 + error) ** _DOUBT, size, cause)


def design_effect(errors: Tensor, lots: Tensor) -> float:
    """How many of these rows tell as much as an independent one."""
    return _effect(errors, lots, "").size


def examples_of(batch: Batch) -> Examples:
    """The examples of the rows that `batch.chunks()` yields, of which there must be one."""
    parts = [Traits.of(batch, chunk) for chunk in batch.chunks()]
    return find_examples(joined(parts), batch.grouped_by)
