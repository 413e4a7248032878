"""Turns labels as people write them into class numbers."""

import math
from collections.abc import Sequence

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request, Split
from order_calib.data.errors import InputError

_BLANK = ("", "nan")
_NO_AND_YES = (("false", "true"), ("no", "yes"), ("negative", "positive"), ("neg", "pos"))
# Fewer rows than this say nothing about which column stands for their class.
_FEWEST_ROWS = 5


def distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different labels, with 2.0 as "2", and each cell's place among them."""
    found, places = np.unique(cells, return_inverse=True)
    return np.array([_plainly(str(word).strip()) for word in found]), places.reshape(cells.shape)


def _plainly(word: str) -> str:
    if not names.NUMBER.fullmatch(word):
        return word
    number = float(word.replace(",", ".").replace("−", "-"))
    return str(int(number)) if number.is_integer() else word.lower()


def left_out(words: np.ndarray, request: Request) -> np.ndarray:
    """Which labels are blank, or the one to ignore."""
    return np.isin(words, [*_BLANK, str(request.ignore_index)])


def right_or_wrong(labels: np.ndarray, predictions: np.ndarray, request: Request) -> np.ndarray:
    """Labels for the confidence in some predictions. Those that are left out stay so."""
    words, places = distinct(np.stack([labels, predictions]))
    truth, said = np.char.lower(words)[places]
    if set(truth).isdisjoint(set(said) - set(_BLANK)):
        raise ValueError("No prediction is any row's label. Both must name the classes alike.")
    return np.where(left_out(truth, request), truth, truth == said)


def as_classes(split: Split, request: Request) -> np.ndarray:
    """Class numbers from 0, by the spelling that suits the most labels. Blank ones are ignored."""
    width = 1 if request.multilabel else split.width(request.dim)
    count = max(width, 2)
    classes = [] if request.multilabel else list(split.class_names or ())
    words, places = distinct(split.arrays["labels"])
    used = ~left_out(words, request) | np.isin(words, classes)
    seen = words[used].tolist()

    # Each spelling is one way to write the labels of the classes, in their order.
    numbering = _numbering(set(seen), classes, count)
    numerals = list(map(str, numbering))
    spellings: list[Sequence[str]] = [numerals, list(map(_plainly, classes))]
    if count == 2:
        is_yes_first = tuple(map(names.bare, classes[::-1])) in _NO_AND_YES
        spellings += [pair[::-1] if is_yes_first else pair for pair in _NO_AND_YES]
    # The label that a lone score is named after, as in prob_spam, is its positive class.
    title = split.table.roles["scores"][0].name if split.table and width == 1 else ""
    positive = []
    if names.score_stem(title) and not request.multilabel:
        positive = [word for word in seen if names.find([title], [word]) == [0]]
    positive_last = [word for word in seen if word not in positive] + positive
    if positive and len(seen) == 2:
        spellings.append(positive_last)

    readings = (np.array(names.find(words.tolist(), spelling)) for spelling in spellings)
    best = min(readings, key=lambda found: (found[used] < 0).sum())
    unknown = (used & (best < 0))[places]
    if unknown.any():
        word = str(words[places[unknown][0]])[:40]
        way_out = "--class-names gives other names, and for one score the positive one is last."
        if word.removeprefix("-").isdigit():
            way_out = f"--ignore-index {word} leaves such rows out. {way_out}"
        raise InputError(
            f"has the label {word!r}, and the classes are {names.listed(classes or numerals)}, or "
            "their numbers from 0.",
            way_out,
            row=unknown.nonzero()[0][0],
        )
    # A number in a name may only count the columns, so --class-names overrules it.
    is_overruled = positive and classes and positive[0].isdigit()
    if positive and not is_overruled and not best[words == positive[0]].all():
        raise ValueError(
            f"{title!r} names a negative class. Add --class-names {','.join(positive_last)!r}"
        )
    if numbering != range(count):
        split.notes.append(f"The labels of the classes are {names.listed(numerals)}.")
    if blank := (np.isin(words, _BLANK) & ~used)[places].sum():
        split.notes.append(f"Left out for a blank label: {blank:,} of {places.size:,}.")
    return np.where(used, best, request.ignore_index)[places]  # type: ignore[arg-type]


def _numbering(seen: set[str], classes: Sequence[str], count: int) -> Sequence[int]:
    """The number that stands for each class."""

    def covers(numbers: Sequence[int]) -> bool:
        return seen <= set(map(str, numbers))

    from_0 = range(count)
    from_1 = range(1, count + 1)
    in_names = names.numbers(classes)
    if in_names and in_names != list(from_0) and covers(in_names):
        if covers(from_0) and sorted(in_names) != list(from_0):
            raise ValueError(
                f"The labels {names.listed(sorted(seen))} could count from 0, or be the numbers "
                f"in the names {names.listed(classes)}. Number both from 0."
            )
        return in_names
    if covers(from_1) and {"1", str(count)} <= seen:
        return from_1
    return (-1, 1) if count == 2 and seen == {"-1", "1"} else from_0


def check_order(split: Split, labels: np.ndarray) -> None:
    """Refuses labels if the rows of two classes put another column first, far beyond chance."""
    count = split.scores.shape[1]
    used = (labels >= 0) & (labels < count)
    labels = labels[used]
    predictions = split.scores.argmax(1).numpy()[used]
    rows = len(labels)
    # For each class: the share of rows that have it, that predict it, and that do both.
    labelled, predicted, right = (
        np.bincount(classes, minlength=count) / max(rows, 1)
        for classes in (labels, predictions, labels[labels == predictions])
    )
    # For each pair of a label and a prediction: how often it occurs, and would by chance.
    pairs, seen = np.unique(labels * count + predictions, return_counts=True)
    label, column = np.divmod(pairs, count)
    chance = rows * labelled[label] * predicted[column]
    spread = np.sqrt(chance * (1 - labelled[label]) * (1 - predicted[column]))
    # The largest of count² standard normal values stays under this.
    bound = 2 * math.sqrt(math.log(count)) + 1
    misplaced = (
        (seen >= _FEWEST_ROWS)
        & (seen - chance > bound * spread)
        & (seen / rows > labelled[label] / 2)
        & (right <= labelled * predicted)[label]
    )
    if misplaced.sum() >= 2:
        raise ValueError(
            f"{split.path}: rows of class {label[misplaced][0]} score highest in column "
            f"{column[misplaced][0]}, counting from 0 along {split.listed('scores')}. If the "
            "labels count from 1, subtract 1. Or list a table's columns in their order with "
            "--score-columns."
        )
