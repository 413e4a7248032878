"""Writes calibrated scores into the table that they came from."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from order_calib.cli import names
from order_calib.cli.split import Split
from order_calib.cli.tables import parquet, text
from order_calib.cli.tables.table import Column, Table, columns_of


def write(path: Path, kind: str, scores: np.ndarray, probabilities: bool, split: Split) -> None:
    """`kind` is the format's suffix, and `probabilities` says what `scores` holds."""
    if scores.ndim > 2:
        raise ValueError(f"A table holds two axes, and these are {scores.shape}. Write .npz.")
    scores = scores.reshape(len(scores), -1)
    classes = split.class_names or ()
    if len(classes) != scores.shape[1]:
        classes = [f"class_{i}" for i in range(scores.shape[1])]
    table = split.table or Table(path, columns_of(classes, scores))
    old = table.roles["scores"] or table.columns
    if not table.has_header:
        usual = dict(zip(old + table.roles["labels"], [*classes, "label"], strict=False))
        for column in table.columns:
            column.name = usual.get(column, f"column_{column.name}")

    # What takes the place of each column.
    new = {column: [column] for column in table.columns}
    taken = {column.name for column in new.keys() - old}
    for column in old:
        values, scores = np.hsplit(scores, [column.width])
        name = column.name
        names_the_other = names.says_probabilities(name) == (not probabilities)
        is_misnamed = names_the_other or names.says_log_probabilities(name)
        if is_misnamed or probabilities != split.probabilities:
            name = names.holding(name, probabilities)
        column.name = _unused(name, taken)
        if kind == ".parquet" and column.lengths is not None:
            lists = [row[:length] for row, length in zip(values, column.lengths, strict=True)]
            new[column] = [Column(column.name, pa.array(lists))]
        else:
            new[column] = columns_of(column.titles(), values)
    columns = [column for each in new.values() for column in each]

    # What came from other files follows, if it has one value for each row or each score.
    rows = len(table.filled)
    for name, cells in split.arrays.items():
        title = "label" if name == "labels" else name
        own = [title] if cells.size == rows else [f"{title}_{each}" for each in classes]
        if cells.size == rows * len(own):
            columns += columns_of([_unused(each, taken) for each in own], cells.reshape(rows, -1))
    if rows < len(table.rows):
        columns = [column.take(table.rows) for column in columns]
    if kind == ".parquet":
        parquet.write(path, columns, table)
    else:
        text.write(path, columns, table, tabs=kind == ".tsv")


def _unused(name: str, taken: set[str]) -> str:
    """A name that is not yet taken, and from now on is."""
    while name in taken:
        name += "_new"
    taken.add(name)
    return name


def other_columns(split: Split) -> dict[str, np.ndarray]:
    """A table's columns that are no scores, as arrays for an archive."""
    roles = split.table.roles
    taken = {*split.arrays, "logits", "probs", "class_names"}
    arrays = {}
    for i, column in enumerate(split.table.columns):
        if [column] == roles["weights"]:
            arrays[_unused("sample_weight", taken)] = column.numbers
        elif column not in roles["scores"]:
            name = "labels" if [column] == roles["labels"] else column.name.strip()
            arrays[_unused(name or f"column_{i}", taken)] = parquet.as_array(column)
    return arrays
