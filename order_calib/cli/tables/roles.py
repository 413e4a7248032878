"""Gives columns their roles: by an option, the calibrator, a name or the labels. Or else asks."""

from collections import defaultdict

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request
from order_calib.cli.tables.options import by_name, by_number, option, question, select
from order_calib.cli.tables.table import Columns, Table, listed, titles

# These may have the role, or be a patient's weight and an arm of a trial.
_DOUBTFUL = {"weight": "weights", "group": "groups"}


def name_roles(table: Table, tables: list[Table], request: Request) -> None:
    """The roles that options, a calibrator and names give. Of two `tables`, the last has labels."""
    roles = table.roles
    given = request.columns
    has_labels = request.labels in (None, table.path)
    has_scores = request.labels != table.path
    for role, choices in given.items():
        if role not in ("labels", "scores"):
            roles[role] = [column for column in select(tables, choices) if column in table.columns]
        elif role == "labels" and has_labels:
            roles[role] = select([table], choices)
        elif role == "scores" and has_scores and "*" not in str(choices):
            roles[role] = select([table], choices)  # a pattern waits for `find_scores`
    if has_scores and table.has_header and "scores" not in given:
        roles["scores"] = _known_to_the_calibrator(table, request)

    for column in table.free():
        role = names.kind(column.name, request.multilabel).replace("row numbers", "ids")
        if role in ("labels", "weights", "groups", "ids"):
            is_overruled = role in given or (role == "labels" and not has_labels)
            roles["not used" if is_overruled else role].append(column)
    if len(roles["labels"]) > 1 and "labels" not in given:  # a class can be named y
        roles["labels"] = [column for column in roles["labels"] if names.fold(column.name) != "y"]
    for column in table.free():
        if role := _DOUBTFUL.get(names.fold(column.name), ""):
            is_settled = role in given or roles[role] or column in roles["segments"]
            if request.scored and not is_settled:
                raise question(
                    table,
                    f"does {column.name!r} hold the {role} of a fit?",
                    f"{option(role, table, column)} (if so)",
                    option("not used", table, column),
                )
            roles["not used"].append(column)
    if not (has_scores or roles["labels"]):
        roles["labels"] = table.columns if len(table.columns) == 1 else table.free()

    for role, found in roles.items():
        many = role in ("scores", "ids", "not used") or (role == "labels" and request.multilabel)
        if request.scored and not many and len(found) > 1:
            answers = (option(role, table, column) for column in found)
            raise question(table, f"the {role} could be in any of {listed(found)}.", *answers)


def _known_to_the_calibrator(table: Table, request: Request) -> Columns:
    """The columns that a calibrator's names find, unless one more is numbered like them."""
    known = list(request.known_columns)
    free = table.free()
    if request.multilabel:
        free = [column for column in free if names.kind(column.name, True) != "labels"]
    if len(known) == request.known_width == 1:
        if found := [c for c in free if list(map(names.fold, c.titles())) == [names.fold(*known)]]:
            return found
        raise question(
            table,
            f"the calibrator was fitted on {known[0]!r}, which is none of {listed(free)}.",
            "--score-columns with the name of that model's score",
        )
    nearest = by_name(known, free)
    found = by_name(known, [column for column in free if names.score_stem(column.name)]) or nearest
    if nearest and set(nearest).isdisjoint(found):
        raise _which_set(table, found, nearest)
    if not found:
        return [column for column in free if known and column.titles() == known]
    has_one_more = any(names.numbers([found[0].name, c.name]) for c in set(free) - set(found))
    return [] if has_one_more else found


def find_scores(table: Table, request: Request, labels: list[str]) -> Columns:
    """`labels` are the different ones, or for multi-label rows the names of their columns."""
    free = [column for column in table.free() if column not in table.roles["segments"]]
    # A few cells that are no numbers do not make a column text. They are refused one by one.
    numeric = [c for c in free if 2 * (~np.isnan(c.numbers)).sum() >= (~c.is_blank()).sum() > 0]
    if patterns := request.columns.get("scores"):
        numeric = [column for column in select([table], patterns) if column in numeric]
    if not numeric:
        raise ValueError(f"{table.path} has no scores like -1.25 in {listed(table.columns)}.")
    if patterns:
        return numeric

    numbers = [int(word) for word in labels if word.isdecimal()]
    classes = max(len(labels), max(numbers, default=0) + (0 in numbers))
    # Two classes may have one score or two, and two columns are as likely to be two models.
    width = request.known_width or (classes if classes > 2 or request.multilabel else 0)

    # Lists of different lengths may have a score for each token, so they come last.
    ragged = [column for column in numeric if column.is_ragged and names.score_stem(column.name)]
    sets = _marked_sets([column for column in free if not column.is_ragged])
    marked = [columns for columns in sets if len(titles(columns)) > 1 and {*columns} & {*numeric}]
    if len(marked) > 1:
        raise _which_set(table, *marked)
    if marked:
        return marked[0]
    if len(numeric) == 1:
        return numeric

    kinds = {column: names.kind(column.name) for column in table.free() if not column.is_ragged}
    unmarked = by_number([column for column in numeric if kinds.get(column) in ("", "labels")])
    own = titles(unmarked)
    labels_name_all = table.has_header and set(names.find(labels, own)) >= set(range(len(own)))
    if len(own) == len(unmarked) > 1 and (labels_name_all or len(own) == width):
        return unmarked
    lone = [column for column in numeric if kinds.get(column) in ("score", "confidence")]
    has_predictions = table.roles["predictions"] or "predictions" in kinds.values()
    if len(lone) == 1 and (has_predictions or (classes <= 2 and kinds[lone[0]] == "score")):
        return lone
    if len(ragged) == 1 and width > 1:
        return ragged

    plain = [c for c in unmarked if c.width == 1 and names.says_probabilities(c.name) is None]
    one_may_do = classes == 2 or request.known_width == 1 or len(plain) < 2
    answers = [option("scores", table, c) for c in numeric if c.width > 1 or one_may_do]
    if len(plain) > 1:
        answers.append(f"{option('scores', table, *plain)} (less any that is no class)")
    and_labels = f", and the labels {names.listed(labels)}" if labels else ""
    text = f"which are the scores? It has numbers in {listed(numeric)}{and_labels}."
    raise question(table, text, *answers)


def _marked_sets(columns: Columns) -> list[Columns]:
    """The columns whose names mark them as scores, in sets that are marked alike."""
    sets = defaultdict(list)
    for column in columns:
        if stem := names.score_stem(column.name):
            is_numbered = names.bare(column.name).isdigit()
            sets[stem, names.kind(column.name), is_numbered].append(column)
    two_models = ("score", "", False)  # such as svm_score and mlp_score, which mark no class
    return [by_number(s) for key, s in sets.items() if key != two_models or len(s) != 2]


def _which_set(table: Table, *sets: Columns) -> ValueError:
    answers = (option("scores", table, *columns) for columns in sets)
    return question(table, "there is more than one set of scores.", *answers)
