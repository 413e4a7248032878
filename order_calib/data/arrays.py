"""Turns arrays, lists, data frames and names into tensors."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.utils.rnn import pad_sequence

from order_calib.data.errors import InputError
from order_calib.runtime import checks


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor from a tensor, an array or nested lists of numbers."""
    if isinstance(value, Tensor):
        checks.check_tensor(name, value)
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"The parts of {name} differ in shape. Pad them to one shape.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold numbers, and it is a {type(value).__name__} of {array.dtype}."
        )
    if array.dtype.kind == "u" and array.itemsize > 1:  # torch 2.9 cannot index these
        array = array.astype(np.int64)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def plain(name: str, value: Any) -> Tensor:
    """With no gradient and no subclass, since two subclasses refuse to meet in one operation."""
    return as_tensor(name, value).as_subclass(Tensor).detach()


def as_scores(value: Any, multilabel: bool = False, width: int = 0) -> Tensor:
    """Rows of different lengths are padded with masks, to the longest or to `width`."""
    if not isinstance(value, Tensor):
        if getattr(value, "dtype", None) == np.object_:  # such as a data frame's column of lists
            value = list(value)
        if multilabel and is_list_by_label(value):
            value = _positives(value)
        elif _is_ragged(value):
            value = _padded(value, width)
    scores = as_tensor("logits", value)
    return scores if scores.is_floating_point() or scores.is_complex() else scores.float()


def _is_ragged(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and value and np.ndim(value[0]) == 1):
        return False
    return len(set(map(len, value))) > 1


def _padded(rows: Sequence[Any], width: int) -> Tensor:
    # Joining the rows gives them one type. A spare row at the end sets the least width.
    scores = torch.cat([as_scores(row) for row in rows])
    parts = [*scores.split([len(row) for row in rows]), scores.new_zeros(width)]
    return pad_sequence(parts, batch_first=True, padding_value=-math.inf)[:-1]


def is_list_by_label(value: Any) -> bool:
    """Whether this is what a multi-label `predict_proba` of scikit-learn returns."""
    if not (isinstance(value, list) and value):
        return False
    return all(
        isinstance(array, np.ndarray) and array.ndim == 2 and np.allclose(array.sum(1), 1)
        for array in value
    )


def _positives(by_label: list[np.ndarray]) -> np.ndarray:
    for label, array in enumerate(by_label):
        if array.shape[1] != 2:
            raise InputError(
                "A list of probabilities needs two columns for each label, absent and present, and "
                f"label {label} has {array.shape[1]}. Train the estimator on rows of both kinds."
            )
    return np.stack([array[:, 1] for array in by_label], 1)


def distinct_names(value: Any) -> tuple[list[Any], Tensor]:
    """The different numbers or texts in `value`, in order, and each entry's place among them."""
    if isinstance(value, Tensor):
        value = value.tolist() if value.is_floating_point() else value.cpu()
    names = np.asarray(value)
    if names.dtype.kind not in "biuf":
        names = names.astype(str)
    distinct, places = np.unique(names, return_inverse=True)
    return distinct.tolist(), torch.from_numpy(places.reshape(names.shape))


def group_numbers(groups: Any) -> Tensor:
    """An int64 for each name of a group, the same in every batch and process."""
    if distributed.is_available() and isinstance(groups, distributed.ProcessGroup):
        raise TypeError(
            "groups names each row's independent example, and it was given processes. Pass those "
            "as group."
        )
    names, places = distinct_names(groups)
    numbers = np.array(names)
    if numbers.dtype.kind == "U" or (numbers % 1).any():
        digests = (hashlib.blake2b(str(name).encode(), digest_size=8).digest() for name in names)
        numbers = np.frombuffer(b"".join(digests), np.int64)
    return torch.from_numpy(numbers.astype(np.int64))[places]


def dense_ranks(values: Tensor) -> Tensor:
    """Each value's place among the different values."""
    return values.unique(return_inverse=True)[1]


def rows_by_number(numbers: Tensor, count: int) -> Sequence[Tensor]:
    """For each number under `count`, the places that hold it."""
    return numbers.argsort(stable=True).split(numbers.bincount(minlength=count).tolist())


def joined(parts: Sequence[Any]) -> Any:
    """Puts together the rows of tensors, or of named tuples of them, field by field."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return parts[0]._make(map(joined, zip(*parts, strict=True)))


def selected(fields: Any, rows: Tensor | slice) -> Any:
    """Some rows of a tensor, or of each field of a named tuple."""
    if isinstance(fields, Tensor):
        return fields[rows]
    return fields._make(selected(field, rows) for field in fields)
