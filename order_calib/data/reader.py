"""The one reader: from scores and labels, as people bring them, to checked rows."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib.data import arrays, names
from order_calib.data.description import Description
from order_calib.data.errors import InputError
from order_calib.data.names import UNKNOWN
from order_calib.data.resemblance import (
    Resemblance,
    in_range,
    is_distribution,
    logarithms,
    masks_as_zeros,
)
from order_calib.nn.served import two_columns
from order_calib.reference.curve import log_odds
from order_calib.reference.weak_order import MASK_LEVEL
from order_calib.runtime import checks

# The most scores and rows in a chunk. No more scores are copied at once, whatever their strides.
_CHUNK_SCORES = 2**20
_CHUNK_ROWS = 2**16


class Chunk(NamedTuple):
    scores: Tensor  # (rows, classes), in float32 or float64. One score a row is two columns here
    labels: Tensor  # class numbers, or for multi-label rows (rows, classes) of 0, 1 and UNKNOWN
    weights: Tensor
    numbers: Tensor  # each row's place in the batch, counting those that were left out


class _Fault(NamedTuple):
    rows: Tensor  # whether each has it. The other fields are those of InputError
    text: str
    advice: str = ""
    option: str | None = None


def has_one_score(scores: Tensor, dim: int) -> bool:
    """Whether each row is a single score for class 1."""
    return scores.ndim == 1 or scores.shape[checks.check_rows("logits", scores, dim)] == 1


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Batch:
    """Scores with their labels, weights and groups, read a chunk at a time.

    If `labels` is left out, every row counts and has the label 0.

    Attributes:
        binary: Whether each row is one score, which chunks hold as two columns.
        lone_scores: Whether each score stands alone: one a row, or one for each label.
        shape: The axes of the rows: those of the scores, less the classes.
        grouped_by: What says which rows belong together: "groups", "the first axis", or None.
    """

    def __init__(
        self,
        description: Description,
        scores: Any,
        labels: Any = ...,
        weights: Any = None,
        groups: Any = None,
    ) -> None:
        self.description = description
        self.probabilities = bool(description.probabilities)
        self.multilabel = description.multilabel
        self._read_scores(scores, labels)
        self._read_labels(labels)
        self._chosen: Tensor | None = None
        self._weights = self._groups = None
        if weights is not None:
            self._weights = self._one_a_row("sample_weight", arrays.plain("sample_weight", weights))
        self.grouped_by = "the first axis" if self.shape[1:].numel() > 1 else None
        if groups is not None:
            self._groups = self._one_a_row_or_entry("groups", arrays.group_numbers(groups))
            self.grouped_by = "groups"

    def _read_scores(self, scores: Any, labels: Any) -> None:
        dim = self.description.dim
        class_names = self.description.class_names
        width = 0 if class_names is None else len(class_names)
        # Such a list is multi-label even if nobody said so, and the labels' error will tell them.
        by_label = arrays.is_list_by_label(scores) and np.shape(labels)[1:] == (len(scores),)
        given = arrays.plain("logits", arrays.as_scores(scores, self.multilabel or by_label, width))
        checks.check_floats("logits", given)
        self.binary = has_one_score(given, dim) and not self.multilabel
        self.lone_scores = self.binary or self.multilabel
        self._given_shape = tuple(given.shape)
        self.scores = given[:, None] if given.ndim == 1 else given.movedim(dim, -1)
        self.shape = self.scores.shape[:-1]
        self.num_classes = 2 if self.binary else self.scores.shape[-1]
        texts = names.checked_names(class_names, self.num_classes)
        names.check_columns(scores, texts)

    def _read_labels(self, labels: Any) -> None:
        if labels is ...:
            shape = self._given_shape if self.multilabel else self.shape
            labels = torch.zeros(shape, dtype=torch.int8, device="cpu")
            self._ignored = None
        else:
            labels, self._ignored = names.class_numbers(labels, self.description)
        if labels.is_complex():
            raise TypeError(f"labels must be class numbers, and they are {labels.dtype}.")
        if not self.multilabel:
            self._labels = self._one_a_row("labels", labels)
        elif labels.shape == self._given_shape:
            self._labels = labels.movedim(self.description.dim, -1).reshape(-1, self.num_classes)
        else:
            raise InputError(
                "Multi-label rows need a 0 or 1 for each score: logits is "
                f"{self._given_shape} and labels is {tuple(labels.shape)}. If they are images of "
                "two sizes, resize the logits."
            )

    def _one_a_row(self, name: str, value: Tensor) -> Tensor:
        sizes = _without_ones(value.shape)
        if sizes == _without_ones(self.shape):
            return value.cpu().flatten()
        given = self._given_shape
        fault = (
            f"{name} needs one entry for each row: logits is {given}, so {name} must be "
            f"{tuple(self.shape)}, and it is {tuple(value.shape)}."
        )
        if name == "labels" and value.shape == given:
            advice = (
                "If a row can have several labels, or none, pass multilabel=True. For one-hot "
                "labels, pass their argmax. For one score a pixel, dim must name an axis of size 1."
            )
            raise InputError(fault, advice, option="multilabel")
        less_one_axis = (given[:axis] + given[axis + 1 :] for axis in range(len(given)))
        fits_another_dim = sizes in map(_without_ones, less_one_axis)
        if name == "labels" and len(given) > 3 and not fits_another_dim:
            raise InputError(
                f"{fault} Resize the logits to the labels' height and width, as with "
                "torch.nn.functional.interpolate."
            )
        raise InputError(fault, "Check that dim names the axis of classes.", option="dim")

    def _one_a_row_or_entry(self, name: str, value: Tensor) -> Tensor:
        """One value for each row, or for each entry of the first axis."""
        return value if value.shape == self.shape[:1] else self._one_a_row(name, value)

    def _at(self, values: Tensor, numbers: Tensor) -> Tensor:
        """What a result of `_one_a_row_or_entry` holds for the numbered rows."""
        return values[numbers // (len(self._labels) // len(values))]

    def groups_of(self, numbers: Tensor) -> Tensor:
        """The group of each numbered row, or without groups its place along the first axis."""
        if self._groups is None:
            return numbers // self.shape[1:].numel()
        return self._at(self._groups, numbers)

    def segments(self, by: Any) -> dict[str, Tensor]:
        """For each name in `by`, the numbers of its rows that count."""
        distinct, which = arrays.distinct_names(by)
        numbers = torch.cat([chunk.numbers for chunk in self.chunks()])
        which = self._at(self._one_a_row_or_entry("by", which), numbers)
        parts = zip(distinct, arrays.rows_by_number(which, len(distinct)), strict=True)
        return {str(name): numbers[rows] for name, rows in parts if len(rows)}

    def only(self, numbers: Tensor) -> "Batch":
        part = copy.copy(self)
        part._chosen = numbers
        return part

    def chunks(self) -> Iterator[Chunk]:
        """The rows that count, each of them checked."""
        size = min(max(1, _CHUNK_SCORES // self.num_classes), _CHUNK_ROWS)
        count = len(self._labels if self._chosen is None else self._chosen)
        for start in range(0, count, size):
            numbers = torch.arange(start, min(start + size, count), device="cpu")
            if self._chosen is not None:
                numbers = self._chosen[numbers]
            labels = self._labels[numbers].cpu().double()
            weights = labels.new_ones(len(labels))
            if self._weights is not None:
                weights = self._weights[numbers].double()
            known = labels != (math.nan if self._ignored is None else self._ignored)
            kept = (weights != 0) & known.view(len(labels), -1).any(1)
            if kept.any():
                yield self._checked(*(t[kept] for t in (labels, known, weights, numbers)))

    def judged(self) -> "Batch":
        """For a batch that is the whole input: checks each row, and then all of them together."""
        found = Resemblance()
        for chunk in self.chunks():
            found = found.plus(self.resemblance(chunk))
        found.check(self.description.probabilities)
        return self

    def _rows(self, numbers: Tensor) -> Tensor:
        first, last = int(numbers[0]), int(numbers[-1])
        if len(self.shape) == 1 and last - first + 1 == len(numbers):
            scores = self.scores[first : last + 1].contiguous()
        else:
            place = np.unravel_index(numbers.numpy(), self.shape)
            scores = self.scores[tuple(map(torch.from_numpy, place))]
        scores = scores.to(checks.result_type(scores))
        return two_columns(scores[:, 0], self.probabilities) if self.binary else scores

    def _checked(self, labels: Tensor, known: Tensor, weights: Tensor, numbers: Tensor) -> Chunk:
        scores = self._rows(numbers)
        highest = self.num_classes - 1
        if self.multilabel:
            scores = torch.where(known.to(scores.device), scores, 0.0)
            highest = 1
        top = scores.amax(1).cpu()
        wrong = known & (labels != labels.round().clamp(0, highest))
        first_wrong = labels.take(wrong.byte().argmax())
        faults = [
            _Fault(~(top < math.inf), "holds NaN or +inf."),
            _Fault((top == -math.inf) & (not self.multilabel), "holds only -inf."),
            _Fault(
                wrong.view(len(labels), -1).any(1),
                f"has the label {first_wrong:g}, and labels are whole numbers from 0 to {highest}.",
                names.LABEL_ADVICE,
                "ignore_index",
            ),
            _Fault(
                (weights < 0) | ~weights.isfinite(),
                "has a sample weight that is negative or not finite.",
            ),
        ]
        if self.probabilities:
            rule = "" if self.lone_scores else ", and sum to 1 or less but not to 0"
            text = f"is not a probability distribution: entries must be from 0 to 1{rule}."
            advice = "For logits, leave out probabilities=True."
            rows = ~self.could_be_probabilities(scores).cpu()
            faults.append(_Fault(rows, text, advice, "probabilities"))
            scores = scores.clamp(0, 1).masked_fill(scores <= MASK_LEVEL, -math.inf)
        found = torch.stack([fault.rows for fault in faults], 1).nonzero()
        if len(found):
            row, kind = found[0].tolist()
            _, text, advice, option = faults[kind]
            raise InputError(text, advice, row=int(numbers[row]), option=option)
        classes = torch.where(known, labels, UNKNOWN).long().to(scores.device)
        return Chunk(scores, classes, weights, numbers)

    def logits(self, chunk: Chunk) -> Tensor:
        """A chunk's scores as logits, which are finite where probabilities are 0 or 1."""
        if not self.probabilities:
            return chunk.scores
        return log_odds(chunk.scores) if self.multilabel else logarithms(chunk.scores)

    def could_be_probabilities(self, scores: Tensor) -> Tensor:
        """For each row of a chunk."""
        if self.lone_scores:
            return in_range(scores).all(1)
        scores = masks_as_zeros(scores)
        totals = scores.sum(1)
        return is_distribution(scores) | (in_range(scores).all(1) & (totals > 0) & (totals < 1))

    def resemblance(self, chunk: Chunk) -> Resemblance:
        return Resemblance.of(chunk.scores[:, 1] if self.binary else chunk.scores, self.lone_scores)
