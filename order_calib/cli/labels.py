"""Turns labels as people write them into class numbers."""

import math
from collections.abc import Sequence

import numpy as np

from order_calib.cli import names

_NO_AND_YES = (("false", "true"), ("no", "yes"), ("negative", "positive"), ("neg", "pos"))
# Fewer rows than this say nothing about which column stands for their class.
_FEWEST_ROWS = 5


def from_names(cells: np.ndarray, classes: Sequence[str] | None, count: int) -> np.ndarray:
    """The class of each label that is a word, or NaN. `count` is the number of classes."""
    words, rows = np.unique(cells.astype(str), return_inverse=True)
    choices = [classes] if classes else []
    if count == 2:
        turned = classes and tuple(map(names.bare, classes[::-1])) in _NO_AND_YES
        choices += [pair[::-1] if turned else pair for pair in _NO_AND_YES]
    found = [np.array(names.find(words.tolist(), choice), float)[rows] for choice in choices]
    best = min(found, key=lambda numbers: np.isnan(numbers).sum(), default=None)
    return np.full(cells.shape, np.nan) if best is None else best.reshape(cells.shape)


def from_numbers(
    values: np.ndarray, classes: Sequence[str] | None, count: int, ignore_index: int
) -> tuple[np.ndarray, list[str]]:
    """Class numbers from 0, with a note if the file counts otherwise. Wrong ones are kept."""
    used = values != ignore_index
    seen = set(np.unique(values[used]).tolist())
    from_zero = seen <= set(range(count))
    own = names.numbers(classes) if classes else None
    if own is not None and own != list(range(count)) and seen <= set(own):
        if from_zero and sorted(own) != list(range(count)):
            raise ValueError(
                f"the labels {sorted(map(int, seen))[:6]} could count from 0, or be the numbers "
                f"in the names {names.listed(classes or ())}. Number both from 0."
            )
        note = "Labels are the numbers in the classes' names."
    elif not from_zero and {1, count} <= seen <= set(range(1, count + 1)):
        own, note = list(range(1, count + 1)), f"Labels count from 1 to {count}."
    elif count == 2 and seen == {-1, 1}:
        own, note = [-1, 1], "Labels are -1 and 1."
    else:
        return values, []
    order = np.argsort(own)
    places = np.searchsorted(own, values, sorter=order).clip(max=count - 1)
    return np.where(used, order[places], values), [note]


def misplaced(predictions: np.ndarray, labels: np.ndarray) -> tuple[int, int] | None:
    """A class, and the other column that its rows put first, if the two are out of step.

    It takes two classes whose own column comes first less often than by chance, while another does
    so far more often. A classifier that is only weak or biased has none.
    """
    rows, count = len(labels), int(max(labels.max(), predictions.max())) + 1
    pairs, seen = np.unique(labels * count + predictions, return_counts=True)
    label, column = np.divmod(pairs, count)
    has, picks = (np.bincount(v, minlength=count) / rows for v in (labels, predictions))
    own = np.bincount(labels[labels == predictions], minlength=count)
    chance = rows * has[label] * picks[column]
    spread = np.sqrt(chance * (1 - has[label]) * (1 - picks[column]))
    # The largest of count² standard normal values stays under this.
    bound = 2 * math.sqrt(math.log(max(count, 2))) + 1
    far = (seen >= _FEWEST_ROWS) & (seen - chance > bound * spread) & (2 * seen > rows * has[label])
    far &= (own <= rows * has * picks)[label]
    return (int(label[far][0]), int(column[far][0])) if far.sum() >= 2 else None
