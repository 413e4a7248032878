"""The names of classes, and labels that are given by name."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from order_calib.data.arrays import distinct_names, plain
from order_calib.data.description import Description
from order_calib.data.errors import InputError

# In place of a class number: a label that is left out.
UNKNOWN = -1
LABEL_ADVICE = (
    "If the labels name the classes in another way, list those names as class_names. To leave a "
    "row out, give it the label ignore_index."
)


def _listed(names: Any) -> list[Any]:
    return names.tolist() if isinstance(names, Tensor | np.ndarray) else list(names)


def checked_names(names: Sequence[Any] | None, num_classes: int) -> tuple[str, ...] | None:
    """As text."""
    if names is None:
        return None
    texts = tuple(map(str, _listed(names)))
    if isinstance(names, str | Mapping) or not len(texts) == len(set(texts)) == num_classes:
        raise InputError(
            f"class_names needs a list of {num_classes} different names, one for each class, and "
            f"it is {names!r:.200}."
        )
    return texts


def check_columns(scores: Any, names: Sequence[str] | None) -> None:
    """A data frame that names the classes must have them in order."""
    columns = tuple(map(str, getattr(scores, "columns", ())))
    if names and columns != names and sorted(columns) == sorted(names):
        raise InputError(
            f"The scores' columns are {columns!r:.200}, and class_names has them in another order. "
            "Select them in that order, as in scores[list(class_names)]."
        )


def class_numbers(labels: Any, description: Description) -> tuple[Tensor, int | None]:
    """The labels as places among the scores, and the number that then marks an ignored one."""
    ignored: Any = description.ignore_index
    names = []
    if description.class_names is not None and not description.multilabel:
        names = _listed(description.class_names)
    are_numbers = names and all(isinstance(name, Real) for name in names)
    are_words = not isinstance(labels, Tensor) and np.asarray(labels).dtype.kind in "OUST"
    if not (are_words or are_numbers):
        return plain("labels", labels), ignored
    if not names:
        raise TypeError(
            "labels must hold numbers, unless class_names lists them in the order of the scores, "
            f"and they are {np.asarray(labels).dtype}."
        )

    place_of = {name: place for place, name in enumerate(names)}
    if not are_numbers and ignored in range(len(names)):  # a whole number is then a place
        place_of[names[ignored]] = UNKNOWN
    place_of[ignored] = UNKNOWN
    if are_words:
        place_of = {str(name): place for name, place in place_of.items()}
    distinct, which = distinct_names(labels)
    for number, label in enumerate(distinct):
        if label not in place_of:
            raise InputError(
                f"has a wrong label: {label!r} is none of the class_names, {names!r:.200}.",
                LABEL_ADVICE,
                row=int((which == number).byte().argmax()),
                option="ignore_index",
            )
    return torch.tensor([place_of[label] for label in distinct], device="cpu")[which], UNKNOWN
