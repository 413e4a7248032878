"""Gives columns their roles: by an option, the calibrator, a name or the labels. Or else asks."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request
from order_calib.cli.tables.table import Column, Table, titles

# These may have the role, or be a patient's weight and an arm of a trial.
_DOUBTFUL = {"weight": "weights", "group": "groups"}
_SETS = "there is more than one set of scores."


def name_roles(table: Table, tables: list[Table], request: Request) -> None:
    """The roles that options, a calibrator and names give. Of two `tables`, the last has labels."""
    roles, given = table.roles, request.columns
    has_labels = not request.labels or request.labels == table.path
    has_scores = not (request.labels and has_labels)
    for role, wanted in given.items():
        if {"labels": has_labels, "scores": has_scores and "*" not in str(wanted)}.get(role, True):
            among = [table] if role in ("labels", "scores") else tables
            roles[role] = [column for column in _select(among, wanted) if column in table.columns]
    if has_scores and table.has_header and not given.get("scores"):
        roles["scores"] = _known(table, request)
    for column in table.free():
        role = names.kind(column.name, request.multilabel).replace("row numbers", "ids")
        if role in ("labels", "weights", "groups", "ids"):
            is_unused = given.get(role) or (role == "labels" and not has_labels)
            roles["not used" if is_unused else role].append(column)
    if len(roles["labels"]) > 1 and not given.get("labels"):  # a class can be named y
        roles["labels"] = [column for column in roles["labels"] if names.fold(column.name) != "y"]
    for column in table.free():
        if role := _DOUBTFUL.get(names.fold(column.name), ""):
            is_settled = given.get(role) or roles[role] or column in roles["segments"]
            if request.scored and not is_settled:
                yes, no = option(role, table, column), option("not used", table, column)
                text = f"does {column.name!r} hold the {role} of a fit?"
                raise question(table, text, [f"{yes} (if so)", no])
            roles["not used"].append(column)
    if not (has_scores or roles["labels"]):
        roles["labels"] = table.columns if len(table.columns) == 1 else table.free()
    for role, found in roles.items():
        many = role in ("scores", "ids", "not used") or (role == "labels" and request.multilabel)
        if request.scored and not many and len(found) > 1:
            answers = [option(role, table, column) for column in found]
            raise question(table, f"the {role} could be in any of {listed(found)}.", answers)


def _known(table: Table, request: Request) -> list[Column]:
    """The columns that a calibrator's names find, unless one more is numbered like them."""
    known, among = list(request.known_columns), table.free()
    among = [c for c in among if not (request.multilabel and names.kind(c.name, True) == "labels")]
    if len(known) == request.known_width == 1:
        if found := [c for c in among if list(map(names.fold, c.parts)) == [names.fold(*known)]]:
            return found
        text = f"the calibrator was fitted on {known[0]!r}, which is none of {listed(among)}."
        raise question(table, text, ["--score-columns with the name of that model's score"])
    first = by_name(known, among)
    found = by_name(known, [column for column in among if names.score_stem(column.name)]) or first
    if first and not set(first) & set(found):
        raise question(table, _SETS, [option("scores", table, *s) for s in (found, first)])
    if found and any(names.numbers([found[0].name, c.name]) for c in set(among) - set(found)):
        return []
    return found or [column for column in among if known and column.parts == known]


def find_scores(table: Table, request: Request, labels: list[str]) -> list[Column]:
    """`labels` are the different ones, or for multi-label rows the names of their columns."""
    free = [column for column in table.free() if column not in table.roles["segments"]]
    # A few cells that are no numbers do not make a column text. They are refused one by one.
    numeric = [c for c in free if 2 * (~np.isnan(c.numbers)).sum() >= (~c.is_blank()).sum() > 0]
    if patterns := request.columns.get("scores"):
        numeric = [column for column in _select([table], patterns) if column in numeric]
    if not numeric:
        raise ValueError(f"{table.path} has no scores like -1.25 in {listed(table.columns)}.")
    sets = defaultdict(list)
    for column in free:
        if stem := names.score_stem(column.name):
            sets[stem, names.kind(column.name), names.bare(column.name).isdigit()].append(column)
    if len(sets["score", "", False]) == 2:  # such as svm_score and mlp_score, which mark no class
        del sets["score", "", False]
    marked = [by_number(s) for s in sets.values() if len(titles(s)) > 1 and set(s) & set(numeric)]
    if patterns or len(marked) == 1 or len(numeric) == 1:
        return marked[0] if marked and not patterns else numeric
    if marked:
        raise question(table, _SETS, [option("scores", table, *columns) for columns in marked])

    kinds = {column: names.kind(column.name) for column in table.free()}
    unmarked = by_number([column for column in numeric if kinds[column] in ("", "labels")])
    own, numbers = titles(unmarked), [int(word) for word in labels if word.isdecimal()]
    count = max(len(labels), max(numbers, default=0) + (0 in numbers))
    named = table.has_header and set(names.find(labels, own)) >= set(range(len(own)))
    # Two columns beside labels of 0 and 1 are as likely to be two models.
    counted = request.known_width or count * (count > 2 or request.multilabel)
    if len(own) == len(unmarked) > 1 and (named or len(own) == counted):
        return unmarked
    lone = [column for column in numeric if kinds[column] in ("score", "confidence")]
    predicted = table.roles["predictions"] or "predictions" in kinds.values()
    if len(lone) == 1 and (predicted or (count <= 2 and kinds[lone[0]] == "score")):
        return lone
    each = [c for c in unmarked if len(c.parts) == 1 and names.says_probabilities(c.name) is None]
    alone = count == 2 or request.known_width == 1 or len(each) < 2
    answers = [option("scores", table, c) for c in numeric if len(c.parts) > 1 or alone]
    if len(each) > 1:
        answers.append(f"{option('scores', table, *each)} (less any that is no class)")
    shown = listed(numeric) + f", and the labels {names.listed(labels)}" * bool(labels)
    raise question(table, f"which are the scores? It has numbers in {shown}.", answers)


def _select(tables: Sequence[Table], wanted: Sequence[str]) -> list[Column]:
    """Columns by name, by number from 0, or by a pattern with `*`, in lists with commas."""
    found: list[Column] = []
    for choice in wanted:
        for part in [choice] if any(_matches(t, choice) for t in tables) else choice.split(","):
            if not (columns := [column for table in tables for column in _matches(table, part)]):
                has = " ".join(f"{table.path} has {listed(table.columns)}." for table in tables)
                raise ValueError(f"There is no column {part!r}. {has}")
            found += columns
    return list(dict.fromkeys(found))


def _matches(table: Table, choice: str) -> list[Column]:
    columns = table.columns
    for spell in (str.strip, names.fold):
        if found := [column for column in columns if spell(column.name) == spell(choice)]:
            return found
    if re.fullmatch(r"-?[0-9]+", choice.strip()) and -len(columns) <= int(choice) < len(columns):
        return [columns[int(choice)]]
    pattern = ".*".join(map(re.escape, names.fold(choice).split("*")))
    return by_number([c for c in columns if re.fullmatch(pattern, names.fold(c.name))])


def by_name(wanted: Sequence[str], columns: list[Column]) -> list[Column]:
    """A column of its own for each name, or else nothing."""
    found = names.find(wanted, [column.name for column in columns])
    return [columns[i] for i in found] if len(set(found) - {-1}) == len(wanted) else []


def by_number(columns: list[Column]) -> list[Column]:
    numbers = names.numbers([column.name for column in columns]) or range(len(columns))
    return [columns[i] for i in sorted(range(len(columns)), key=numbers.__getitem__)]


def listed(columns: Sequence[Column]) -> str:
    return names.listed([column.name for column in columns])


def option(role: str, table: Table, *columns: Column) -> str:
    """The option that gives these columns a role, quoted for a shell."""
    own = [column.name.strip() for column in columns]
    pattern = re.sub(r"\d+", "*", own[0])
    if len(own) > names.MOST_LISTED and _matches(table, pattern) == list(columns):
        return f"{names.OPTIONS[role][0]} {shlex.quote(pattern)}"
    for i, column in enumerate(columns):
        if not re.fullmatch(r"\w([\w.:\[\]()-]| \b)*", own[i]):
            own[i] = str(table.columns.index(column))
    return f"{names.OPTIONS[role][0]} {shlex.quote(','.join(own))}"


def question(table: Table, text: str, answers: Sequence[str]) -> ValueError:
    return ValueError(f"{table.path}: {text} Add {' or '.join(answers[: names.MOST_LISTED])}")
