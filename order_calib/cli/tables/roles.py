"""Gives columns their roles: by an option, the calibrator, a name or the labels. Or else asks."""

from collections import defaultdict

from order_calib.cli import names
from order_calib.cli.split import Request
from order_calib.cli.tables.options import by_number, listed, option, question, select
from order_calib.cli.tables.table import Column, Table, titles

# These may have the role, or be a patient's weight and an arm of a trial.
_DOUBTFUL = {"weight": "weights", "group": "groups"}
_ONE_COLUMN = ("weights", "groups", "segments", "predictions")


def name_roles(table: Table, tables: list[Table], request: Request) -> None:
    """The roles that options, a calibrator and names give. Of two `tables`, the last has labels."""
    roles, given = table.roles, request.columns
    has_labels = not request.labels or request.labels == table.path
    has_scores = not (request.labels and has_labels)
    for role, wanted in given.items():
        if {"labels": has_labels, "scores": has_scores and "*" not in str(wanted)}.get(role, True):
            among = [table] if role in ("labels", "scores") else tables
            roles[role] = [column for column in select(among, wanted) if column in table.columns]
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
        is_single = role in _ONE_COLUMN or (role == "labels" and not request.multilabel)
        if request.scored and is_single and len(found) > 1:
            answers = [option(role, table, column) for column in found]
            raise question(table, f"the {role} could be in any of {listed(found)}.", answers)


def _known(table: Table, request: Request) -> list[Column]:
    """The columns that a calibrator's names find, unless one more is numbered like them."""
    known, among = list(request.known_columns), table.free()
    among = [c for c in among if not (request.multilabel and names.kind(c.name, True) == "labels")]
    found = [among[i] for i in names.find_all(known, [column.name for column in among])]
    if found and any(names.numbers([found[0].name, c.name]) for c in set(among) - set(found)):
        return []
    return found or [column for column in among if known and column.parts == known]


def find_scores(table: Table, request: Request, labels: list[str]) -> list[Column]:
    """`labels` are the different ones, or for multi-label rows the names of their columns."""
    free = [column for column in table.free() if column not in table.roles["segments"]]
    numeric = [column for column in free if column.holds_numbers()]
    if patterns := request.columns.get("scores"):
        numeric = [column for column in select([table], patterns) if column in numeric]
    if not numeric:
        raise ValueError(f"{table.path} has no scores like -1.25 in {listed(table.columns)}.")
    sets = defaultdict(list)
    for column in free:
        if stem := names.score_stem(column.name):
            sets[stem, names.kind(column.name), names.bare(column.name).isdigit()].append(column)
    marked = [by_number(s) for s in sets.values() if len(titles(s)) > 1 and set(s) & set(numeric)]
    if patterns or len(marked) == 1 or len(numeric) == 1:
        return marked[0] if marked and not patterns else numeric
    if marked:
        answers = [option("scores", table, *columns) for columns in marked]
        raise question(table, "there is more than one set of scores.", answers)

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
    answers = [option("scores", table, c) for c in numeric if len(c.parts) > 1 or count == 2]
    if each := by_number([column for column in numeric if len(column.parts) == 1]):
        answers.append(f"{option('scores', table, *each)} (less any that is no class)")
    shown = listed(numeric) + f", and the labels {names.listed(labels)}" * bool(labels)
    raise question(table, f"which are the scores? It has numbers in {shown}.", answers)
