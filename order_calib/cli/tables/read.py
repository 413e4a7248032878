"""Reads the scores of a table, and the labels of that table or another."""

import itertools
from pathlib import Path

import numpy as np
import torch

from order_calib.cli import archives, labels, names
from order_calib.cli.split import Request, Split
from order_calib.cli.tables import json_lines, parquet, roles, text
from order_calib.cli.tables.join import join
from order_calib.cli.tables.options import by_name, by_number, option, question
from order_calib.cli.tables.table import (
    Column,
    Columns,
    Table,
    columns_of,
    listed,
    names_of,
    titles,
)


def read(path: Path, request: Request, split: Split | None) -> Split:
    """`split` holds the scores already, if they come from an archive."""
    paths = filter(None, [path, request.labels])
    tables = [_open(p, request.encoding) for p in paths if names.file_format(p) in names.TABLES]
    for table in tables:
        roles.name_roles(table, tables, request)
    if request.labels and names.file_format(request.labels) in names.ARCHIVES:
        array = archives.read_labels(request.labels)
        columns = columns_of(itertools.repeat("labels"), array.reshape(len(array), -1))
        tables.append(Table(request.labels, columns))
        tables[-1].roles["labels"] = columns
    split = split or _split(tables[0], tables[-1].roles["labels"], request)

    found: dict[str, Columns] = {}
    if own := split.table:
        unused = [c for c in own.roles["not used"] + own.free() if c not in own.roles["segments"]]
        for role, columns in (own.roles | {"not used": unused}).items():
            if columns:
                found[role] = columns
                split.read_as[role] = titles(columns) if role == "scores" else names_of(columns)
    if (other := tables[-1]) is not own:
        rows = join(split, other, request)
        for role, columns in other.roles.items():
            if columns and role not in ("ids", "not used"):
                found[role] = [column.take(rows) for column in columns]
                split.read_as[role] = [f"{c.name} in {other.path.name}" for c in columns]

    if "labels" in found and (request.scored or request.labels):
        as_array = Column.text if request.scored else parquet.as_array
        if request.multilabel:
            columns = _in_class_order(found["labels"], split)
            split.arrays["labels"] = np.column_stack(list(map(as_array, columns)))
        else:
            split.arrays["labels"] = as_array(found["labels"][0])
    if request.scored:
        for role, (column, *_) in found.items():
            if role == "weights":
                split.arrays["sample_weight"] = column.numbers
            elif role in ("groups", "segments"):
                split.arrays[role] = column.text()
            elif role == "predictions":
                truth = split.arrays["labels"]
                split.arrays["labels"] = labels.right_or_wrong(truth, column.text(), request)
    return split


def _open(path: Path, encoding: str | None) -> Table:
    kind = names.file_format(path)
    try:
        if kind == ".parquet":
            return parquet.read(path)
        reader = json_lines.read if kind == ".jsonl" else text.read
        return reader(path, text.lines_of(path, encoding))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _split(table: Table, of_labels: Columns, request: Request) -> Split:
    """The table's scores. The columns of labels help to find them."""
    if request.scored and not of_labels:
        raise ValueError(
            f"{table.path} has no labels. Name their file after it, or one of "
            f"{listed(table.columns)} with --label-column."
        )
    seen = names_of(of_labels)
    if of_labels and not request.multilabel:
        words, _ = labels.distinct(of_labels[0].text())
        seen = sorted(set(words[~labels.left_out(words, request)].tolist()))
    columns = table.roles["scores"] or roles.find_scores(table, request, seen)
    if len(known := by_name(request.known_columns, columns)) == len(columns):
        columns = known
    table.roles["scores"] = columns
    scores = _scores(table, columns, request.known_width)

    own = titles(columns)
    split = Split(table.path, scores, all(map(names.says_probabilities, own)), table=table)
    if len(own) > 1 or request.multilabel:
        # A mark is no part of a class's name, unless the labels have it too.
        bare = [names.bare(c.name, str.strip) for c in columns if names.score_stem(c.name)]
        is_marked = 1 < len(set(bare) - set(own)) == len(own) and set(own).isdisjoint(seen)
        if table.has_header:
            split.class_names = bare if is_marked else own
    elif _is_confidence(table, request, len(seen)):
        split.class_names = names.WRONG_AND_RIGHT
        split.notes.append("The score is for whether the prediction is right.")
    if table.roles["predictions"] and split.class_names != names.WRONG_AND_RIGHT:
        raise ValueError("--prediction-column needs one score a row.")
    return split


def _scores(table: Table, columns: Columns, known_width: int) -> torch.Tensor:
    own = titles(columns)
    if len(set(own)) < len(own):
        raise ValueError(f"{table.path} has two columns named {max(own, key=own.count)!r}.")
    if {True, False} <= set(map(names.says_probabilities, own)):
        raise ValueError(f"{listed(columns)} mix logits and probabilities. Name one kind.")
    parts = []
    for column in columns:
        if column.is_ragged:
            column.width = max(column.width, known_width)
        parts.append(column.scores())
        reason = f"which is not a number like -1{column.decimal or '.'}25."
        table.refuse(column, np.isnan(parts[-1]).any(1), reason)
    return torch.from_numpy(np.hstack(parts))


def _is_confidence(table: Table, request: Request, classes: int) -> bool:
    """One score beside predictions is their confidence, unless it may be that of class 1."""
    own = table.roles
    (score,) = own["scores"]
    was_fitted_so = request.class_names == names.WRONG_AND_RIGHT
    looks_so = not request.known_width and (classes > 2 or names.kind(score.name) == "confidence")
    if own["predictions"] or not (was_fitted_so or looks_so):
        return bool(own["predictions"])
    named = [column for column in table.free() if names.kind(column.name) == "predictions"]
    if named and not was_fitted_so and classes <= 2 and score.numbers.min() < 0.5:
        raise question(
            table,
            "a top class of two is never under 0.5, so is the score for the positive class?",
            f"{option('not used', table, named[0])} (if so)",
            option("predictions", table, named[0]),
        )
    if request.scored and (was_fitted_so or named) and len(named) != 1:
        raise ValueError(f"{table.path}: name its predictions with --prediction-column.")
    own["predictions"] = named
    return bool(named)


def _in_class_order(columns: Columns, split: Split) -> Columns:
    """A multi-label table's columns of labels, by their names if the classes have any."""
    own = names_of(columns)
    classes = split.class_names or ()
    in_order = by_name(classes, columns)
    is_partly_named = not in_order and max(names.find(classes, own), default=-1) >= 0
    if len(own) != split.scores.shape[-1] or (is_partly_named and not names.numbers(own)):
        raise ValueError(
            f"The labels {listed(columns)} do not match the scores {split.listed('scores')}. "
            "Name one for each with --label-column."
        )
    return in_order or by_number(columns)
