"""Turns labels as people write them into class numbers."""

import math
from collections.abc import Sequence

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request, Split

BLANK = ("", "nan")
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


def right_or_wrong(labels: np.ndarray, predictions: np.ndarray, request: Request) -> np.ndarray:
    """Labels for the confidence in some predictions. Those that are left out stay so."""
    words, places = distinct(np.stack([labels, predictions]))
    truth, said = np.char.lower(words)[places]
    if not set(truth) & set(said) - set(BLANK):
        raise ValueError("No prediction is any row's label. Both must name the classes alike.")
    return np.where(np.isin(truth, [*BLANK, str(request.ignore_index)]), truth, truth == said)


def as_classes(split: Split, request: Request) -> np.ndarray:
    """Class numbers from 0, by the reading that suits the most labels. Blank ones are ignored."""
    count = 2 if request.multilabel else max(split.width(request.dim), 2)
    classes = () if request.multilabel else split.class_names or ()
    words, places = distinct(split.arrays["labels"])
    used = ~np.isin(words, [*BLANK, str(request.ignore_index)]) | np.isin(words, list(classes))
    seen = words[used].tolist()
    numbering = _numbering(set(seen), classes, count)
    spellings = [list(map(str, numbering)), list(map(_plainly, classes))]
    if count == 2:
        turned = tuple(map(names.bare, classes[::-1])) in _NO_AND_YES
        spellings += [list(pair[::-1] if turned else pair) for pair in _NO_AND_YES]
    # The label that a lone score is named after, as in prob_spam, is its positive class.
    is_lone = split.table and split.width(request.dim) == 1 and not request.multilabel
    title = split.table.roles["scores"][0].name if is_lone else ""
    named = [w for w in seen if names.score_stem(title) and names.find([title], [w]) == [0]]
    turn = [word for word in seen if word not in named] + named
    spellings += [turn] if named and len(turn) == 2 and not classes else []
    readings = [np.array(names.find(words.tolist(), spelling)) for spelling in spellings]
    best = min(readings, key=lambda found: (found[used] < 0).sum())
    for place in np.argwhere((used & (best < 0))[places])[:1]:
        word = str(words[places[tuple(place)]])[:40]
        way = f"--ignore-index {word} leaves such rows out. " * word.removeprefix("-").isdigit()
        raise ValueError(
            f"Row {place[0]} has the label {word!r}, and the classes are "
            f"{names.listed(classes or spellings[0])}, or their numbers from 0. {way}"
            "--class-names gives other names, and for one score the positive one is last."
        )
    # A number in a name may only count the columns, so --class-names overrules it.
    if named and not best[words == named[0]].all() and not (classes and named[0].isdigit()):
        raise ValueError(f"{title!r} names a negative class. Add --class-names {','.join(turn)!r}")
    if numbering != range(count):
        split.notes.append(f"The labels of the classes are {names.listed(spellings[0])}.")
    if blank := (np.isin(words, BLANK) & ~used)[places].sum():
        split.notes.append(f"Left out for a blank label: {blank:,} of {places.size:,}.")
    return np.where(used, best, request.ignore_index)[places]


def _numbering(seen: set[str], classes: Sequence[str], count: int) -> Sequence[int]:
    """The number that stands for each class."""
    own, from_0 = names.numbers(classes), seen <= set(map(str, range(count)))
    if own and own != list(range(count)) and seen <= set(map(str, own)):
        if from_0 and sorted(own) != list(range(count)):
            raise ValueError(
                f"The labels {names.listed(sorted(seen))} could count from 0, or be the numbers "
                f"in the names {names.listed(classes)}. Number both from 0."
            )
        return own
    if {"1", str(count)} <= seen <= set(map(str, range(1, count + 1))):
        return range(1, count + 1)
    return (-1, 1) if count == 2 and seen == {"-1", "1"} else range(count)


def check_order(split: Split, labels: np.ndarray) -> None:
    """Refuses labels if the rows of two classes put another column first, far beyond chance."""
    count, used = split.scores.shape[1], (labels >= 0) & (labels < split.scores.shape[1])
    labels, predictions = labels[used], split.scores.argmax(1).numpy()[used]
    pairs, seen = np.unique(labels * count + predictions, return_counts=True)
    label, column = np.divmod(pairs, count)
    has, picks = (np.bincount(v, minlength=count) for v in (labels, predictions))
    own, rows = np.bincount(labels[labels == predictions], minlength=count), len(labels)
    chance = has[label] * picks[column] / rows
    spread = np.sqrt(chance * (1 - has[label] / rows) * (1 - picks[column] / rows))
    # The largest of count² standard normal values stays under this.
    bound = 2 * math.sqrt(math.log(count)) + 1
    far = (seen >= _FEWEST_ROWS) & (seen - chance > bound * spread) & (2 * seen > has[label])
    far &= (own * rows <= has * picks)[label]
    if far.sum() >= 2:
        raise ValueError(
            f"{split.path}: rows of class {label[far][0]} score highest in column {column[far][0]},"
            f" counting from 0 along {split.listed('scores')}. If the labels count from 1, "
            "subtract 1. Or list a table's columns in their order with --score-columns."
        )
