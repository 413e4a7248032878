"""Decides which columns are scores, labels, ids, groups and weights."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request
from order_calib.cli.tables.table import Table

# Fewer rows than this can be whole numbers, or lie from 0 to 1, by chance.
_ROWS_TO_SUSPECT = 8
_BY_CHANCE = 1e-6
# Columns that add up to 1 this nearly are probabilities, whatever else they look like.
_SUM_TOLERANCE = 0.05
# A number with signs around it, such as 12 % or (3.5), which must not pass for text.
_NEARLY_A_NUMBER = re.compile(r"\W*\d[\d.,' ]*(e[-+]?\d+)?\W*|\W*(inf|nan)", re.IGNORECASE)
_LABEL_OF_A_CLASS = re.compile(r"(labels?|target|y|is|true)[_.:\s\[]+.+")


@dataclasses.dataclass
class Columns:
    labels: list[int]
    weights: list[int]
    groups: list[int]
    ids: list[int]
    ignored: list[int]
    # In the order of the classes.
    scores: list[int] = dataclasses.field(default_factory=list)
    # Whether they are scores only because they hold numbers, and in order only as they stand.
    assumed: bool = False

    def taken(self) -> set[int]:
        roles = (self.labels, self.weights, self.groups, self.ids, self.ignored, self.scores)
        return {i for columns in roles for i in columns}

    def read_as(self, table: Table) -> dict[str, list[str]]:
        shown = ("scores", "labels", "weights", "groups", "ids")
        roles = {role: getattr(self, role) for role in shown}
        taken = self.taken() - set(self.ignored)
        roles["not used"] = [i for i in range(len(table.names)) if i not in taken]
        return {role: [table.names[i] for i in found] for role, found in roles.items() if found}


def select(table: Table, choices: Sequence[str], required: bool = True) -> list[int]:
    """Columns by name, by number from 0, or by a pattern with `*`, in lists with commas."""
    found: list[int] = []
    for choice in choices:
        whole = _matches(table, choice)
        for part in [choice] if whole else choice.split(","):
            columns = _matches(table, part)
            if required and not columns:
                raise ValueError(
                    f"{table.path} has no column {part!r}. It has {names.listed(table.names, 12)}."
                )
            found += columns
    return list(dict.fromkeys(found))


def _matches(table: Table, choice: str) -> list[int]:
    for spell in (str.strip, names.fold):
        if found := [i for i, name in enumerate(table.names) if spell(name) == spell(choice)]:
            return found
    width = len(table.names)
    if re.fullmatch(r"-?[0-9]+", choice.strip()) and -width <= int(choice) < width:
        return [int(choice) % width]
    pattern = ".*".join(map(re.escape, names.fold(choice).split("*")))
    found = [i for i, name in enumerate(table.names) if re.fullmatch(pattern, names.fold(name))]
    return _by_number(table, found)


def of_scores(table: Table, request: Request) -> Columns:
    """The roles in a file of scores. What the user names comes first, then what is known."""
    named = select(table, request.score_columns)
    # A pattern such as * leaves out what has another role, and cannot take text.
    loose = any("*" in choice for choice in request.score_columns)
    known = _known(table, request) if not named else []
    columns = roles(table, request, [] if loose else named + known, request.labels is None)
    free = [i for i in range(len(table.names)) if i not in columns.taken()]
    if loose:
        named = _by_number(table, [i for i in named if i in free and _holds_numbers(table, i)])
    if request.score_columns or known:
        columns.scores = named + known
    else:
        _find_scores(table, columns, [i for i in free if _holds_numbers(table, i)])
    if not columns.scores:
        raise ValueError(
            f"{table.path} has no column of scores among {names.listed(table.names)}. Scores are "
            "numbers like -1.25, one in each cell, and --score-columns names their columns."
        )
    spelled = [table.names[i].strip() for i in columns.scores]
    if len(set(spelled)) < len(spelled):
        twice = next(name for name in spelled if spelled.count(name) > 1)
        raise ValueError(f"{table.path} has two columns named {twice!r}. Rename one.")
    if len(request.known_columns or ()) > 1 and not known and not request.class_names:
        _follow_calibrator(table, columns, request)
    return columns


def roles(table: Table, request: Request, scores: list[int], has_labels: bool) -> Columns:
    """Every role but that of scores. With two files, an option may name a column of either."""
    alone = request.labels is None
    given = {
        "labels": select(table, request.label_column) if has_labels else [],
        "weights": select(table, [request.weight_column] if request.weight_column else [], alone),
        "groups": select(table, [request.group_column] if request.group_column else [], alone),
        "ids": select(table, request.id_column, alone),
        "ignored": select(table, request.ignore_column, alone),
    }
    taken = {*scores, *(i for found in given.values() for i in found)}
    free = {i: names.fold(name) for i, name in enumerate(table.names) if i not in taken}
    for role, usual, option in [
        ("labels", names.LABELS, "--label-column"),
        ("weights", names.WEIGHTS, "--weight-column"),
        ("groups", names.GROUPS, "--group-column"),
    ]:
        found = [i for i, name in free.items() if name in usual]
        if role != "weights" and (role == "groups" or given[role] or len(found) > 1):
            found = [i for i in found if not _has_fractions(table, i)]  # a class can be named y
        if role == "labels" and request.multilabel:
            found = [i for i, name in free.items() if _LABEL_OF_A_CLASS.fullmatch(name)]
            found = [i for i in found if not _has_fractions(table, i)]
        elif len(given[role] or found) > 1 and request.scored:
            raise ValueError(
                f"{table.path}: the {role} could be in any of {table.listed(given[role] or found)}."
                f" Name one with {option}."
            )
        if given[role]:
            given["ignored"] += found
        given[role] = given[role] or found
    ids = [i for i, name in free.items() if names.is_id(name) and not _has_fractions(table, i)]
    # A separator at the end of each line makes a column with no name and no cells.
    given["ids"] += [i for i in ids if table.frame[i].notna().any()]
    return Columns(
        given["labels"], given["weights"], given["groups"], given["ids"], given["ignored"]
    )


def _known(table: Table, request: Request) -> list[int]:
    """The columns that a calibrator's names find, if they find them all."""
    if not (request.known_columns and table.has_header):
        return []
    ignored = select(table, request.ignore_column, False)
    among = ["" if i in ignored else name for i, name in enumerate(table.names)]
    found = [i for i in names.find(request.known_columns, among) if i is not None]
    if len(set(found)) < len(request.known_columns):
        return []
    # One more column of the same kind would be a class that the calibrator does not have.
    for i, name in enumerate(among):
        if i not in found and names.numbers([among[found[0]], name]):
            return []
    return found


def _follow_calibrator(table: Table, columns: Columns, request: Request) -> None:
    """Puts the scores in the calibrator's order, where both have names that mean something."""
    known, own = request.known_columns or (), [table.names[i] for i in columns.scores]
    found = names.find(known, own)
    if len(known) == len(own) == len(set(found) - {None}):
        columns.scores = [columns.scores[i] for i in found if i is not None]
    elif not (request.score_columns or names.numbers(own) or names.numbers(known)):
        missing = [name for name, i in zip(known, found, strict=True) if i is None]
        raise ValueError(
            f"{table.path} has no column for the calibrator's {names.listed(missing or known)}. "
            f"It has {names.listed(own)}. Rename them, or list them with --score-columns in the "
            f"order of {names.listed(known)}."
        )


def _find_scores(table: Table, columns: Columns, numeric: list[int]) -> None:
    kinds = defaultdict(list)
    for i in numeric:
        name = table.names[i]
        if stem := names.score_stem(name):
            kinds[stem].append(i)
    marked = [found for found in kinds.values() if len(found) > 1]
    if len(marked) > 1:
        raise ValueError(
            f"{table.path} has more than one set of scores: {table.listed(marked[0])}, and "
            f"{table.listed(marked[1])}. Name one with --score-columns, where * is any text."
        )
    if marked:
        columns.scores = _by_number(table, marked[0])
        columns.assumed = not names.numbers([table.names[i] for i in marked[0]])
    else:
        fractions = [i for i in numeric if _has_fractions(table, i)]
        if len(fractions) == 1 and names.is_one_score(table.names[fractions[0]]):
            numeric = fractions
        if len(numeric) > 1:
            _refuse_odd_names(table, numeric)
            _refuse_odd_values(table, numeric)
        columns.scores = _by_number(table, numeric)
        numbered = table.has_header and names.numbers([table.names[i] for i in numeric])
        columns.assumed = not numbered and len(numeric) > 1


def _refuse_odd_names(table: Table, numeric: list[int]) -> None:
    for i in numeric:
        name = table.names[i]
        if names.fold(name) in names.COUNTERS:
            refuse_column(table, i, "holds fractions under no name of its own")
        if names.is_one_score(name) or (len(numeric) == 2 and names.score_stem(name)):
            other = next(j for j in numeric if j != i)
            refuse_column(table, other, f"stands beside {name!r}")
    numbered = [i for i in numeric if re.search("[0-9]", table.names[i])]
    if 2 <= len(numbered) < len(numeric) and names.numbers([table.names[i] for i in numbered]):
        other = next(i for i in numeric if i not in numbered)
        refuse_column(table, other, f"is not named like {table.listed(numbered)}")


def _refuse_odd_values(table: Table, numeric: list[int]) -> None:
    finite = {i: table.numbers(i)[np.isfinite(table.numbers(i))] for i in numeric}
    # The rest are masked classes, or hold cells that are refused one by one.
    finite = {i: values for i, values in finite.items() if len(values) >= _ROWS_TO_SUSPECT}
    if len(finite) < 2 or np.allclose(sum(map(table.numbers, numeric)), 1, atol=_SUM_TOLERANCE):
        return
    numbered = names.numbers([table.names[i] for i in numeric])
    fractions = any(_has_fractions(table, i) for i in finite)
    for i, values in finite.items():
        constant = values.min() == values.max()
        if constant and numbered:
            continue  # a reference class
        if fractions and not _has_fractions(table, i):
            refuse_column(table, i, "holds only whole numbers")
        if constant and any(np.ptp(other) for other in finite.values()):
            refuse_column(table, i, "holds only one value")
    if numbered and table.has_header:
        return
    negative = {i: (values < 0).mean() for i, values in finite.items() if values.any()}
    for i in (i for i in negative if not negative[i] and any(negative.values())):
        if finite[i].max() <= 1:
            refuse_column(table, i, "lies from 0 to 1, and the other scores do not")
        # The chance that a column with the others' share of negative rows has none.
        if (1 - np.median([negative[j] for j in negative if j != i])) ** len(
            finite[i]
        ) < _BY_CHANCE:
            refuse_column(table, i, "is never negative, and the other scores often are")


def refuse_column(table: Table, column: int, reason: str) -> NoReturn:
    raise ValueError(
        f"{table.path}: column {table.names[column]!r} {reason}, so it may be no class. Leave it "
        "out with --ignore-column, or name the classes' columns with --score-columns, where * "
        "takes them all."
    )


def _by_number(table: Table, columns: list[int]) -> list[int]:
    numbers = names.numbers([table.names[i] for i in columns])
    return [i for _, i in sorted(zip(numbers, columns, strict=True))] if numbers else columns


def _holds_numbers(table: Table, column: int) -> bool:
    """Whether most of what is in a column is numbers, however badly they are written."""
    if table.frame[column].dtype.kind in "iuf":
        return bool(table.frame[column].notna().any())
    cells = [cell for cell in table.text(column) if cell]
    return 2 * sum(bool(_NEARLY_A_NUMBER.fullmatch(cell)) for cell in cells) >= max(len(cells), 1)


def _has_fractions(table: Table, column: int) -> bool:
    values = table.numbers(column)
    return bool((np.isfinite(values) & (values != values.round())).any())
