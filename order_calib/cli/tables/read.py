"""Reads the scores of a table, and the labels of that table or another."""

from pathlib import Path

import numpy as np
import torch

from order_calib.cli import labels, names
from order_calib.cli.split import Request, Split
from order_calib.cli.tables import parquet, roles, text
from order_calib.cli.tables.join import join
from order_calib.cli.tables.roles import by_name, by_number, listed, option, question
from order_calib.cli.tables.table import Column, Table, titles


def read(path: Path, request: Request, split: Split | None, given: np.ndarray | None) -> Split:
    """`split` and `given` are any scores and labels from archives. The rest comes from tables."""
    paths = [None if split else path, request.labels if given is None else None]
    tables = [_open(each, request.encoding) for each in paths if each]
    for table in tables:
        roles.name_roles(table, tables, request)
    split = split or _scores(tables[0], tables[-1].roles["labels"], given, request)
    found, segments = dict[str, list[Column]](), tables[0].roles["segments"]
    for table in tables:
        rows = None if table is split.table else join(split, table, request)
        unused = [c for c in table.roles["not used"] + table.free() if c not in segments]
        where = "" if rows is None else f" in {table.path.name}"
        for role, own in (table.roles | {"not used": unused}).items():
            if own and (rows is None or role not in ("ids", "not used")):
                found[role] = own if rows is None else [column.take(rows) for column in own]
                shown = titles(own) if role == "scores" else [column.name for column in own]
                split.read_as[role] = [name + where for name in shown]
    if "labels" in found and (request.scored or request.labels):
        columns = _in_class_order(found["labels"], split) if request.multilabel else found["labels"]
        cells = [c.text() if request.scored else parquet.as_array(c) for c in columns]
        split.arrays["labels"] = np.column_stack(cells) if request.multilabel else cells[0]
    for role, name in (("weights", "sample_weight"), ("groups", "groups"), ("segments", "by")):
        for column in found.get(role, ()) if request.scored else ():
            split.arrays[name] = column.numbers if role == "weights" else column.text()
    if "predictions" in found and request.scored:
        said = found["predictions"][0].text()
        split.arrays["labels"] = labels.right_or_wrong(split.arrays["labels"], said, request)
    return split


def _open(path: Path, encoding: str | None) -> Table:
    try:
        is_parquet = names.table_format(path) == ".parquet"
        return parquet.read(path) if is_parquet else text.read(path, encoding)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _scores(table: Table, truth: list[Column], given: np.ndarray | None, request: Request) -> Split:
    if request.scored and not truth and given is None:
        ways = f"Name their file after it, or one of {listed(table.columns)} with --label-column."
        raise ValueError(f"{table.path} has no labels. {ways}")
    seen = [column.name for column in truth]
    if not request.multilabel and (truth or given is not None):
        words = labels.distinct(truth[0].text() if given is None else given)[0]
        seen = sorted(set(words.tolist()) - {*labels.BLANK, str(request.ignore_index)})
    columns = table.roles["scores"] or roles.find_scores(table, request, seen)
    ordered = by_name(request.known_columns, columns)
    columns = ordered if len(ordered) == len(columns) else columns
    table.roles["scores"], own = columns, titles(columns)
    if len(set(own)) < len(own):
        raise ValueError(f"{table.path} has two columns named {max(own, key=own.count)!r}.")
    if {True, False} <= set(map(names.says_probabilities, own)):
        raise ValueError(f"{listed(columns)} mix logits and probabilities. Name one kind.")
    for column in columns:
        wrong = np.isnan(column.numbers).reshape(len(column.cells), -1).any(1)
        table.refuse(column, wrong, f"which is not a number like -1{column.decimal or '.'}25.")
    scores = torch.from_numpy(np.column_stack([column.numbers for column in columns]))
    if given is not None and len(given) != len(scores):
        raise ValueError(f"There are {len(scores)} rows and {len(given)} labels. {table.gap}")
    split = Split(table.path, scores, all(map(names.says_probabilities, own)), table=table)
    if len(own) > 1 or request.multilabel:
        # A mark is no part of a class's name, unless the labels have it too.
        bare = [names.bare(c.name, str.strip) for c in columns if names.score_stem(c.name)]
        is_marked = 1 < len(set(bare) - set(own)) == len(own) and not set(own) & set(seen)
        split.class_names = (bare if is_marked else own) if table.has_header else None
    elif given is None and _is_confidence(table, request, len(seen)):
        split.class_names = names.WRONG_AND_RIGHT
        split.notes.append("The score is for whether the prediction is right.")
    if table.roles["predictions"] and split.class_names != names.WRONG_AND_RIGHT:
        raise ValueError("--prediction-column needs one score a row, and labels in a table.")
    return split


def _is_confidence(table: Table, request: Request, classes: int) -> bool:
    """One score beside predictions is their confidence, unless it may be that of class 1."""
    own, fitted_so = table.roles, request.class_names == names.WRONG_AND_RIGHT
    shown = classes > 2 or names.kind(own["scores"][0].name) == "confidence"
    if fitted_so or (shown and not request.known_width):
        named = [column for column in table.free() if names.kind(column.name) == "predictions"]
        is_assumed = named and not (fitted_so or own["predictions"])
        if is_assumed and classes <= 2 and own["scores"][0].numbers.min() < 0.5:
            yes, no = (option(role, table, named[0]) for role in ("not used", "predictions"))
            doubt = "a top class of two is never under 0.5, so is the score for the positive class?"
            raise question(table, doubt, [f"{yes} (if so)", no])
        own["predictions"] = own["predictions"] or named
        if request.scored and (fitted_so or named) and len(own["predictions"]) != 1:
            raise ValueError(f"{table.path}: name its predictions with --prediction-column.")
    return bool(own["predictions"])


def _in_class_order(columns: list[Column], split: Split) -> list[Column]:
    """A multi-label table's columns of labels, by their names if the classes have any."""
    own, classes = [column.name for column in columns], split.class_names or ()
    order = by_name(classes, columns)
    partly_named = not order and max(names.find(classes, own), default=-1) >= 0
    if len(own) != split.scores.shape[-1] or (partly_named and not names.numbers(own)):
        raise ValueError(
            f"The labels {listed(columns)} do not match the scores {split.listed('scores')}. "
            "Name one for each with --label-column."
        )
    return order or by_number(columns)
