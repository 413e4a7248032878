"""Turns scores and labels, as people bring them, into checked rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib import checks

# Scores in one chunk. Nothing larger is ever copied, whatever the batch's size or strides.
_CHUNK = 2**20
# Probabilities that were rounded to a few decimals, or to a half type, miss 1 by this much.
SUM_TOLERANCE = 0.02


class Chunk(NamedTuple):
    scores: Tensor  # (rows, classes), in float32 or float64
    labels: Tensor
    weights: Tensor
    numbers: Tensor  # each row's place in the batch, counting those that were left out


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor from a tensor, an array or nested lists of numbers."""
    if isinstance(value, Tensor):
        checks.check_tensor(name, value)
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold numbers, and it is a {type(value).__name__} of {array.dtype}."
        )
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_scores(value: Any) -> Tensor:
    scores = as_tensor("logits", value)
    return scores if scores.is_floating_point() or scores.is_complex() else scores.float()


def has_one_score(scores: Tensor, dim: int) -> bool:
    """Whether each row is a single score for class 1."""
    return scores.ndim == 1 or scores.shape[checks.check_rows("logits", scores, dim)] == 1


def two_columns(scores: Tensor, probabilities: bool) -> Tensor:
    """Adds a last axis: `[0, z]` for a logit, and `[1 - p, p]` for a probability."""
    scores = scores.to(checks.result_type(scores))
    return torch.stack([1 - scores if probabilities else torch.zeros_like(scores), scores], -1)


def refuse_rows(faults: dict[str, Tensor], numbers: Tensor) -> None:
    """Raises for the first row that has any of the faults."""
    found = torch.stack(list(faults.values()), 1).nonzero()
    if len(found):
        row, fault = found[0].tolist()
        raise ValueError(f"Row {int(numbers[row])} {list(faults)[fault]}")


class Batch:
    """Scores with their labels and weights, read a chunk at a time."""

    def __init__(
        self,
        scores: Any,
        labels: Any,
        weights: Any = None,
        *,
        dim: int,
        ignore_index: int | None,
        probabilities: bool,
    ) -> None:
        given = as_scores(scores).detach()
        checks.check_floats("logits", given)
        self.binary = has_one_score(given, dim)
        self.probabilities = probabilities
        self._scores = given[:, None] if given.ndim == 1 else given.movedim(dim, -1)
        self.num_classes = 2 if self.binary else self._scores.shape[-1]
        self.device = given.device

        self._labels = self._one_a_row("labels", labels, given)
        if self._labels.is_complex():
            raise TypeError(f"labels must be class numbers, and they are {self._labels.dtype}.")
        self._labels = self._labels.double()
        self._weights = torch.ones_like(self._labels)
        if weights is not None:
            self._weights = self._one_a_row("sample_weight", weights, given).double()
        kept = self._weights != 0
        self._kept = kept if ignore_index is None else kept & (self._labels != ignore_index)

    def _one_a_row(self, name: str, value: Any, scores: Tensor) -> Tensor:
        tensor, shape = as_tensor(name, value).detach().cpu(), self._scores.shape[:-1]
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            hint = "For one-hot labels, pass their argmax." if tensor.shape == scores.shape else ""
            raise ValueError(
                f"{name} needs one entry for each row: logits is {tuple(scores.shape)}, so {name} "
                f"must be {tuple(shape)}, and it is {tuple(tensor.shape)}. "
                + (hint or "Check that dim names the axis of classes.")
            )
        return tensor.flatten()

    def chunks(self, lowest_label_score: float | None = None) -> Iterator[Chunk]:
        """The rows that count. A label's score must be above any `lowest_label_score`."""
        kept = self._kept.nonzero()[:, 0]
        for numbers in kept.split(max(1, _CHUNK // self.num_classes)) if len(kept) else ():
            place = np.unravel_index(numbers.numpy(), self._scores.shape[:-1])
            scores = self._scores[tuple(torch.tensor(i, device=self.device) for i in place)]
            scores = scores.to(checks.result_type(scores))
            if self.binary:
                scores = two_columns(scores[:, 0], self.probabilities)
            labels, weights = self._labels[numbers], self._weights[numbers]
            classes = labels.nan_to_num().clamp(0, self.num_classes - 1).long().to(self.device)
            faults = self._faults(scores, labels, weights)
            if lowest_label_score is not None:
                masked = scores.gather(1, classes[:, None])[:, 0] <= lowest_label_score
                faults[
                    f"has its label on a masked logit (-inf, or {lowest_label_score:g} or less), "
                    "which no calibrator can give any probability. Leave the row out with "
                    "ignore_index."
                ] = masked.cpu()
            refuse_rows(faults, numbers)
            yield Chunk(scores, classes, weights, numbers)

    def _faults(self, scores: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
        top = scores.amax(1).cpu()
        wrong = (labels != labels.round()) | (labels < 0) | (labels >= self.num_classes)
        first_wrong = float(labels[wrong.int().argmax()])
        faults = {
            "holds NaN or +inf.": ~(top < torch.inf),
            "holds only -inf.": top == -torch.inf,
            f"has the label {first_wrong:g}, and labels must be whole numbers from 0 to "
            f"{self.num_classes - 1}, or ignore_index.": wrong,
            "has a sample weight that is negative or not finite.": ~(
                (weights > 0) & weights.isfinite()
            ),
        }
        if self.probabilities:
            faults[
                "is not a probability distribution: entries must be from 0 to 1 and sum to 1. "
                "For logits, leave out probabilities=True."
            ] = ~is_distribution(scores).cpu()
        return faults


def is_distribution(scores: Tensor) -> Tensor:
    return (scores.amin(1) >= 0) & ((scores.sum(1) - 1).abs() <= SUM_TOLERANCE)
