"""Reads a table of scores, and its labels from it or from another file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from order_calib.cli import labels as class_numbers
from order_calib.cli import names
from order_calib.cli.split import Request, Split
from order_calib.cli.tables import columns as choose
from order_calib.cli.tables.columns import Columns
from order_calib.cli.tables.join import in_order, join
from order_calib.cli.tables.table import Table, read_table
from order_calib.resemblance import is_distribution

_NUMBER = "which is not a number like {}. Correct it, or leave the column out with --ignore-column."


def read_scores(path: Path, request: Request) -> tuple[Split, Columns]:
    table = read_table(path, request.encoding)
    columns = choose.of_scores(table, request)
    scores = np.stack([_numbers(table, i) for i in columns.scores], 1)
    index = table.frame.index
    if len(scores) > 3 and scores[-1].all() and np.allclose(scores[:-1].sum(0), scores[-1], 1e-3):
        raise ValueError(f"{path}: {table.place(index[-1])} is the total of the rows. Remove it.")

    split = Split(path, torch.from_numpy(scores), table=table, score_columns=columns.scores)
    split.read_as, split.place = columns.read_as(table), lambda row: table.place(index[row])
    several = len(columns.scores) > 1 or request.multilabel
    split.class_names = request.class_names or (request.known_columns if several else None)
    if several and table.has_header and not split.class_names:
        split.class_names = [table.names[i].strip() for i in columns.scores]
    if request.labels is not None and columns.labels:
        split.read_as.setdefault("not used", []).extend(split.read_as.pop("labels"))
        columns.ignored, columns.labels = columns.ignored + columns.labels, []
    if request.scored:
        _take(split, table, columns, np.arange(len(scores)), request)
    return split, columns


def add_labels(split: Split, own: Columns | None, request: Request) -> None:
    """Adds what a table of labels holds. `own` is None if the scores are not from a table."""
    assert request.labels is not None
    table = read_table(request.labels, request.encoding)
    columns = _label_columns(table, split, request)
    if own is None:
        rows, note = in_order(len(split.scores), table), "Rows and labels are paired in order."
    else:
        rows, note = join(split.table, own, table, columns, request)
    if len(table.names) == 1 and len(rows) < len(table.frame):
        note += f" The first line of {table.path} is a header."
    split.notes.append(note)
    for role, found in columns.read_as(table).items():
        if role in ("labels", "weights", "groups"):
            split.read_as[role] = [f"{name} in {table.path.name}" for name in found]
    if request.scored:
        _take(split, table, columns, rows, request)
    else:
        for i in columns.labels:
            name = table.names[i] if len(columns.labels) > 1 else "labels"
            split.carried[name] = table.typed([i])[i].to_numpy()[rows]


def check_assumed(split: Split, columns: Columns, request: Request) -> None:
    """Holds scores that nobody named against the labels, which must use the columns as they are."""
    if split.labels is None or request.multilabel or request.score_columns:
        return
    table, count = split.table, len(columns.scores)
    labels = split.labels.numpy().reshape(-1)
    used = np.isin(labels, np.arange(count))
    if count == 1 or len(labels) != len(split.scores) or not used.any():
        return
    labels, predictions = labels[used].astype(int), split.scores.argmax(1).numpy()[used]
    vouched = request.known_columns or request.class_names or is_distribution(split.scores).all()
    if columns.assumed and not vouched:
        # A class number proves that there are as many classes before it. A name proves itself.
        doubted = range(count) if split.labels_are_names else (count - 1, 0)
        seen = set(labels.tolist())
        for i in doubted:
            if i not in seen:
                reason = (
                    "is no row's label"
                    if split.labels_are_names
                    else (f"would be class {i} of {count}, which is no row's label")
                )
                choose.refuse_column(table, columns.scores[i], reason)
    if not split.labels_are_names and (found := class_numbers.misplaced(predictions, labels)):
        label, column = (table.names[columns.scores[i]] for i in found)
        raise ValueError(
            f"{table.path}: rows with label {found[0]} would belong to column {label!r}, and score "
            f"highest in {column!r}. Labels count from 0 along {table.listed(columns.scores)}. "
            "List the columns in the labels' order with --score-columns."
        )


def _label_columns(table: Table, split: Split, request: Request) -> Columns:
    if len(table.names) == 1:
        return Columns([0], [], [], [], [])
    columns = choose.roles(table, request, [], True)
    if not columns.labels:
        free = [i for i in range(len(table.names)) if i not in columns.taken()]
        if request.multilabel and split.class_names:
            found = names.find(split.class_names, table.names)
            free = free if None in found else [i for i in found if i is not None]
        if len(free) != 1 and not request.multilabel:
            raise ValueError(
                f"{table.path}: the labels could be in any of {names.listed(table.names)}. Name "
                "one with --label-column."
            )
        columns.labels = free
    return columns


def _take(split: Split, table: Table, columns: Columns, rows: np.ndarray, request: Request) -> None:
    """Gives the split the labels, weights and groups that some rows of a table have."""
    used = np.zeros(len(table.frame), bool)
    used[rows] = True
    if columns.labels and request.multilabel:
        ordered = _in_class_order(table, columns.labels, split)
        found = [_classes(split, table, i, used, None, 2, request) for i in ordered]
        split.labels = torch.from_numpy(np.stack(found, 1)[rows])
    elif columns.labels:
        count = split.count(request)
        found = [_classes(split, table, columns.labels[0], used, split.class_names, count, request)]
        split.labels = torch.from_numpy(found[0][rows])
    for i in columns.weights:
        values = table.numbers(i)
        table.refuse(
            used & ~((values >= 0) & np.isfinite(values)),
            i,
            "and a weight is a number from 0 up. If these are no weights, name them with "
            "--score-columns or --ignore-column.",
        )
        split.weights = torch.from_numpy(values[rows])
    for i in columns.groups:
        cells = table.text(i)
        table.refuse(used & (cells == ""), i, "and each row needs a group.")
        split.groups = torch.from_numpy(np.unique(cells[rows], return_inverse=True)[1])


def _classes(
    split: Split,
    table: Table,
    column: int,
    used: np.ndarray,
    classes: Sequence[str] | None,
    count: int,
    request: Request,
) -> np.ndarray:
    values = table.numbers(column).copy()
    used = used & (values != request.ignore_index)
    rule = f"Labels are class numbers from 0 to {count - 1}"
    rule += f", or the names {names.listed(classes)}." if classes else "."
    fractions = classes and not np.isin(values[used], np.arange(-1, count + 1)).all()
    if 2 * np.isnan(values[used]).sum() > used.sum() or fractions:
        found = class_numbers.from_names(table.text(column)[used], classes, count)
        if not np.isnan(found).all() or np.isnan(values[used]).all():
            values[used], split.labels_are_names = found, bool(classes)
            rule += " --class-names gives other names, and for one score the positive one is last."
    if not split.labels_are_names and not np.isnan(values[used]).any():
        try:
            values[used], notes = class_numbers.from_numbers(
                values[used], classes, count, request.ignore_index
            )
        except ValueError as error:
            raise ValueError(f"{table.path}: {error}") from None
        split.notes += [note for note in notes if note not in split.notes]
    table.refuse(used & ~np.isin(values, np.arange(count)), column, f"which is no class. {rule}")
    return values


def _in_class_order(table: Table, labels: list[int], split: Split) -> list[int]:
    """A multi-label table's columns of labels, by their names if the classes have any."""
    own = [table.names[i] for i in labels]
    if len(own) != split.scores.shape[-1]:
        raise ValueError(
            f"{table.path} has {len(own)} columns of labels, {names.listed(own)}, for "
            f"{split.scores.shape[-1]} scores a row. Name them with --label-column."
        )
    found = names.find(split.class_names or (), own)
    if found and len(set(found) - {None}) == len(own):
        return [labels[i] for i in found if i is not None]
    if numbers := names.numbers(own):
        return [labels[i] for i in np.argsort(numbers)]
    if any(i is not None for i in found):
        raise ValueError(
            f"{table.path}: only some of the labels {names.listed(own)} are named like the scores "
            f"{names.listed(split.class_names or ())}. Rename the others."
        )
    return labels


def _numbers(table: Table, column: int) -> np.ndarray:
    values = table.numbers(column)
    table.refuse(np.isnan(values), column, _NUMBER.format(f"-1{table.decimal}25"))
    return values
