"""Turns scores and labels, as people bring them, into checked rows."""

import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from order_calib.data import resemblance
from order_calib.data.resemblance import Resemblance, WrongKindError
from order_calib.nn.served import two_columns
from order_calib.reference.curve import LEAST_PROBABILITY, log_odds
from order_calib.runtime import checks

# Scores and rows in one chunk. Nothing larger is ever copied, whatever the batch's size or strides.
_CHUNK_SCORES, _CHUNK_ROWS = 2**20, 2**16
# In a chunk's labels: a cell of a multi-label row that is left out.
UNKNOWN = -1


class Chunk(NamedTuple):
    scores: Tensor  # (rows, classes), in float32 or float64. One score a row is two columns here
    labels: Tensor  # class numbers, or for multi-label rows (rows, classes) of 0, 1 and UNKNOWN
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


def as_scores(value: Any, multilabel: bool = False) -> Tensor:
    if multilabel and _is_list_by_label(value):
        value = _positives(value)
    scores = as_tensor("logits", value)
    return scores if scores.is_floating_point() or scores.is_complex() else scores.float()


def _is_list_by_label(value: Any) -> bool:
    """Whether this is what a multi-label `predict_proba` of scikit-learn returns."""
    return isinstance(value, list) and all(
        isinstance(array, np.ndarray) and array.ndim == 2 and np.allclose(array.sum(1), 1)
        for array in value or [None]
    )


def _positives(by_label: list[np.ndarray]) -> np.ndarray:
    for label, array in enumerate(by_label):
        if array.shape[1] != 2:
            raise ValueError(
                "A list of probabilities needs two columns for each label, absent and present, and "
                f"label {label} has {array.shape[1]}. Train the estimator on rows of both kinds."
            )
    return np.stack([array[:, 1] for array in by_label], 1)


def class_numbers(labels: Any, class_names: Sequence[str] | None) -> Any:
    """Looks up labels that are words. Numbers are returned as they are."""
    if (
        labels is None
        or isinstance(labels, Tensor)
        or (words := np.asarray(labels)).dtype.kind not in "OUST"
    ):
        return labels
    if class_names is None:
        raise TypeError(
            f"labels must hold numbers, and they are {words.dtype}. For the classes' names, "
            "give each one's place among the scores, or give fit the class_names."
        )
    numbers = {str(name): number for number, name in enumerate(class_names)}
    distinct, places = np.unique(words.astype(str), return_inverse=True)
    if unknown := [str(word) for word in distinct if word not in numbers]:
        raise ValueError(
            f"The label {unknown[0]!r} is none of the class_names, {list(numbers)!r:.200}."
        )
    return np.array([numbers[word] for word in distinct], np.int64)[places].reshape(words.shape)


def check_columns(scores: Any, class_names: Sequence[str] | None) -> None:
    """A data frame that names the classes must have them in order."""
    columns = [str(column) for column in getattr(scores, "columns", ())]
    names = [] if class_names is None else list(map(str, class_names))
    if columns != names and sorted(columns) == sorted(names):
        raise ValueError(
            f"The scores' columns are {columns!r:.200}, and class_names has them in another order. "
            "Select them in that order, as in scores[list(class_names)]."
        )


def _plain(tensor: Tensor) -> Tensor:
    """Two different subclasses refuse to meet in one operation."""
    return tensor.as_subclass(Tensor).detach()


def group_numbers(groups: Any) -> Tensor:
    """An int64 for each name of a group, the same in every batch and process."""
    if distributed.is_available() and isinstance(groups, distributed.ProcessGroup):
        raise TypeError(
            "groups names each row's independent example, and it was given processes. Pass those "
            "as group."
        )
    if isinstance(groups, Tensor):
        groups = _plain(groups).cpu()
        groups = groups.double() if groups.is_floating_point() else groups
    names = np.asarray(groups)
    if names.dtype.kind in "biu" or (names.dtype.kind == "f" and (names == names.round()).all()):
        return torch.from_numpy(names.astype(np.int64))
    distinct, places = np.unique(names.astype(str), return_inverse=True)
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in distinct)
    return torch.from_numpy(np.frombuffer(digests, np.int64)[places.ravel()].reshape(names.shape))


def has_one_score(scores: Tensor, dim: int) -> bool:
    """Whether each row is a single score for class 1."""
    return scores.ndim == 1 or scores.shape[checks.check_rows("logits", scores, dim)] == 1


def refuse_rows(faults: dict[str, Tensor], numbers: Tensor, kind: type = ValueError) -> None:
    """Raises for the first row that has any of the faults."""
    found = torch.stack(list(faults.values()), 1).nonzero()
    if len(found):
        row, fault = found[0].tolist()
        raise kind(f"Row {int(numbers[row])} {list(faults)[fault]}")


class Batch:
    """Scores with their labels, weights and groups, read a chunk at a time.

    Attributes:
        binary: Whether each row is one score, which chunks hold as two columns.
        shape: The axes of the rows: those of the scores, less the classes.
    """

    def __init__(
        self,
        scores: Any,
        labels: Any,
        weights: Any = None,
        groups: Any = None,
        *,
        dim: int,
        ignore_index: int | None,
        probabilities: bool | None,
        multilabel: bool = False,
    ) -> None:
        if _is_list_by_label(scores) and np.shape(labels) == (len(scores[0]), len(scores)):
            scores = _positives(scores)
        given = _plain(as_scores(scores, multilabel))
        checks.check_floats("logits", given)
        self.binary = has_one_score(given, dim) and not multilabel
        self.probabilities, self.multilabel = bool(probabilities), bool(multilabel)
        self._given_shape, self._ignore_index = tuple(given.shape), ignore_index
        self._scores = given[:, None] if given.ndim == 1 else given.movedim(dim, -1)
        self.shape, self.device, self.dtype = self._scores.shape[:-1], given.device, given.dtype
        self.num_classes = 2 if self.binary else self._scores.shape[-1]

        answers = _plain(as_tensor("labels", class_numbers(labels, None))).cpu()
        if answers.is_complex():
            raise TypeError(f"labels must be class numbers, and they are {answers.dtype}.")
        if not multilabel:
            self._labels = self._one_a_row("labels", answers)
        elif answers.shape == given.shape:
            self._labels = answers.movedim(dim, -1).reshape(-1, self.num_classes)
        else:
            raise ValueError(
                "With multilabel=True, labels holds a 0 or 1 for each score: logits is "
                f"{self._given_shape} and labels is {tuple(answers.shape)}."
            )
        self._weights = self._groups = None
        self._chosen: Tensor | None = None
        if weights is not None:
            weights = _plain(as_tensor("sample_weight", weights)).cpu()
            self._weights = self._one_a_row("sample_weight", weights)
        if groups is not None:
            self._groups = self._by_row_or_first_axis("groups", group_numbers(groups))

    def _by_row_or_first_axis(self, name: str, value: Tensor) -> Tensor:
        return value if value.shape == self.shape[:1] else self._one_a_row(name, value)

    def _one_a_row(self, name: str, value: Tensor) -> Tensor:
        if [n for n in value.shape if n != 1] != [n for n in self.shape if n != 1]:
            hint = "Check that dim names the axis of classes."
            if name == "labels" and value.shape == self._given_shape:
                hint = (
                    "If a row can have several labels, or none, pass multilabel=True. For one-hot "
                    "labels, pass their argmax. For one score a pixel, dim must name an axis of "
                    "size 1."
                )
            raise ValueError(
                f"{name} needs one entry for each row: logits is {self._given_shape}, so {name} "
                f"must be {tuple(self.shape)}, and it is {tuple(value.shape)}. {hint}"
            )
        return value.flatten()

    @property
    def grouped_by(self) -> str | None:
        """What says which rows belong together: "groups", "the first axis", or nothing."""
        if self._groups is not None:
            return "groups"
        return "the first axis" if math.prod(self.shape[1:]) > 1 else None

    def groups_of(self, numbers: Tensor) -> Tensor:
        """The group of each numbered row, or without groups its place along the first axis."""
        places = self.shape[0] if self._groups is None else len(self._groups)
        chosen = numbers // (len(self._labels) // places)
        return chosen if self._groups is None else self._groups[chosen]

    def segments(self, by: Any) -> dict[str, Tensor]:
        """For each name in `by`, the numbers of its rows that count."""
        names = np.asarray(by.cpu() if isinstance(by, Tensor) else by)
        distinct, inverse = np.unique(
            names if names.dtype.kind in "biuf" else names.astype(str), return_inverse=True
        )
        places = self._by_row_or_first_axis("by", torch.from_numpy(inverse.reshape(names.shape)))
        numbers = torch.cat([places[:0], *(chunk.numbers for chunk in self.chunks())])
        places = places[numbers // (len(self._labels) // max(len(places), 1) or 1)]
        parts = numbers[places.argsort(stable=True)].split(places.bincount().tolist())
        return {str(name): rows for name, rows in zip(distinct, parts, strict=False) if len(rows)}

    def only(self, numbers: Tensor) -> "Batch":
        part = copy.copy(self)
        part._chosen = numbers
        return part

    def chunks(self) -> Iterator[Chunk]:
        """The rows that count."""
        size = min(max(1, _CHUNK_SCORES // self.num_classes), _CHUNK_ROWS)
        count = len(self._labels if self._chosen is None else self._chosen)
        for start in range(0, count, size):
            numbers = torch.arange(start, min(start + size, count), device="cpu")
            numbers = numbers if self._chosen is None else self._chosen[numbers]
            labels = self._labels[numbers].double()
            weights = labels.new_ones(len(labels))
            if self._weights is not None:
                weights = self._weights[numbers].double()
            known = labels != (math.nan if self._ignore_index is None else self._ignore_index)
            kept = (weights != 0) & (known.any(1) if self.multilabel else known)
            if not kept.all():
                labels, known, weights, numbers = (
                    t[kept] for t in (labels, known, weights, numbers)
                )
            if len(numbers):
                yield self._checked(self._rows(numbers), labels, known, weights, numbers)

    def _rows(self, numbers: Tensor) -> Tensor:
        first, last = int(numbers[0]), int(numbers[-1])
        if len(self.shape) == 1 and last - first + 1 == len(numbers):
            scores = self._scores[first : last + 1].contiguous()
        else:
            place = np.unravel_index(numbers.numpy(), self.shape)
            scores = self._scores[tuple(torch.tensor(i, device=self.device) for i in place)]
        scores = scores.to(checks.result_type(scores))
        return two_columns(scores[:, 0], self.probabilities) if self.binary else scores

    def _checked(
        self, scores: Tensor, labels: Tensor, known: Tensor, weights: Tensor, numbers: Tensor
    ) -> Chunk:
        highest = 1 if self.multilabel else self.num_classes - 1
        wrong = known & ((labels != labels.round()) | (labels < 0) | (labels > highest))
        first_wrong = float(labels.flatten()[wrong.flatten().int().argmax()])
        if self.multilabel:
            scores = torch.where(known.to(self.device), scores, 0.0)
        top = scores.amax(1).cpu()
        faults = {
            "holds NaN or +inf.": ~(top < torch.inf),
            "holds only -inf.": (top == -torch.inf) & (not self.multilabel),
            f"has the label {first_wrong:g}, and labels must be whole numbers from 0 to "
            f"{highest}, or ignore_index.": wrong.any(1) if self.multilabel else wrong,
            "has a sample weight that is negative or not finite.": ~(
                (weights > 0) & weights.isfinite()
            ),
        }
        refuse_rows(faults, numbers)
        if self.probabilities:
            rule = "" if self.binary or self.multilabel else " and sum to 1"
            fault = (
                f"is not a probability distribution: entries must be from 0 to 1{rule}. For "
                "logits, leave out probabilities=True."
            )
            refuse_rows(
                {fault: ~self.could_be_probabilities(scores).cpu()}, numbers, WrongKindError
            )
            scores = scores.clamp(0, 1)
        classes = torch.where(known, labels, UNKNOWN).long().to(self.device)
        return Chunk(scores, classes, weights, numbers)

    def logits(self, chunk: Chunk) -> Tensor:
        """A chunk's scores as logits, which are finite where probabilities are 0 or 1."""
        if not self.probabilities:
            return chunk.scores
        if self.multilabel:
            return log_odds(chunk.scores)
        return chunk.scores.clamp(min=LEAST_PROBABILITY).log()

    def could_be_probabilities(self, scores: Tensor) -> Tensor:
        """For each row of a chunk."""
        if self.binary or self.multilabel:
            return resemblance.in_range(scores).all(1)
        return resemblance.is_distribution(scores)

    def resemblance(self, chunk: Chunk) -> Resemblance:
        if not (self.binary or self.multilabel):
            alike = self.could_be_probabilities(chunk.scores)
            return Resemblance(int(alike.sum()), rows=len(alike))
        alike = resemblance.in_range(chunk.scores[:, 1] if self.binary else chunk.scores)
        return Resemblance(int(alike.sum()), lone_scores=alike.numel())
