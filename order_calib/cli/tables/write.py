"""Writes calibrated scores into the table that they came from."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from order_calib.cli import archives, names
from order_calib.cli.split import Split
from order_calib.cli.tables import parquet, text
from order_calib.cli.tables.table import Column, Table


def write(path: Path, kind: str, scores: np.ndarray, holds: bool, split: Split) -> None:
    """`kind` is the format's suffix, and `holds` whether the scores are probabilities."""
    if scores.ndim > 2:
        raise ValueError(f"A table holds two axes, and these are {scores.shape}. Write .npz.")
    scores, classes = scores.reshape(len(scores), -1), split.class_names or ()
    if len(classes) != scores.shape[1]:
        classes = [f"class_{i}" for i in range(scores.shape[1])]
    table = split.table or Table(path, list(map(Column, classes, map(pa.array, scores.T))))
    old = table.roles["scores"] or table.columns
    if not table.has_header:
        usual = dict(zip(old + table.roles["labels"], [*classes, "label"], strict=False))
        for column in table.columns:
            column.name = usual.get(column, f"column_{column.name}")
    new, taken = {c: [c] for c in table.columns}, {c.name for c in set(table.columns) - set(old)}

    def unused(name: str) -> str:
        name = unused(f"{name}_new") if name in taken else name
        taken.add(name)
        return name

    ends = np.cumsum([len(column.parts) for column in old])
    for column, values in zip(old, np.split(scores, ends[:-1], 1), strict=True):
        same = holds == split.probabilities and names.says_probabilities(column.name) != (not holds)
        column.name = unused(column.name if same else names.holding(column.name, holds))
        new[column] = list(map(Column, column.parts, map(pa.array, values.T)))
        if kind == ".parquet" and pa.types.is_nested(column.cells.type):
            new[column] = [Column(column.name, pa.array(list(values)))]
    columns = [column for each in new.values() for column in each]
    for name, cells in split.arrays.items():
        name = "label" if name == "labels" else name
        own = [name] if cells.size == len(scores) else [f"{name}_{each}" for each in classes]
        if cells.size == len(scores) * len(own):
            columns += map(Column, map(unused, own), map(pa.array, cells.reshape(-1, len(own)).T))
    columns = [column.take(table.rows) for column in columns]
    if kind == ".parquet":
        parquet.write(path, columns, table)
    else:
        text.write(path, columns, kind == ".tsv", table)


def other_columns(split: Split) -> dict[str, np.ndarray]:
    """A table's columns that are no scores, as arrays for an archive."""
    roles, arrays = split.table.roles, dict[str, np.ndarray]()
    usual = {tuple(roles[role]): archives.ROLES[role] for role in ("labels", "weights")}
    for i, column in enumerate(split.table.columns):
        name = usual.get((column,), column.name.strip() or f"column_{i}")
        is_taken = name in (*arrays, *split.arrays, "logits", "probs", "class_names")
        if column not in roles["scores"]:
            arrays[f"{name}_{i}" if is_taken else name] = parquet.as_array(column)
    return arrays
