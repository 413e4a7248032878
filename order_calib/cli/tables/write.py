"""Writes calibrated scores into the table that they came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from order_calib.cli import names
from order_calib.cli.split import Split
from order_calib.cli.tables.table import Table, as_text


def write_table(
    path: Path, scores: np.ndarray, probabilities: bool, split: Split, classes: Sequence[str] | None
) -> None:
    if scores.ndim > 2:
        raise ValueError(f"A table holds two axes, and these are {scores.shape}. Write .npz.")
    scores = scores.reshape(len(scores), -1)
    if classes is None or len(classes) != scores.shape[1]:
        classes = [f"class_{i}" for i in range(scores.shape[1])]
    table: Table | None = split.table
    if table is None:
        frame, header = pd.DataFrame(scores), list(classes)
    else:
        calibrated = pd.DataFrame(scores, table.frame.index, list(split.score_columns))
        frame = pd.concat([calibrated, table.typed(_others(split))], axis=1).sort_index(axis=1)
        header = list(table.names)
        if not table.has_header:
            header = [f"column_{name}" for name in header]
            for name in split.read_as.get("labels", ()):
                if name in table.names:
                    header[int(name)] = "label"
            for column, name in zip(split.score_columns, classes, strict=True):
                header[column] = name
    scored = range(len(classes)) if table is None else split.score_columns
    for column, name in zip(
        scored, names.holding([header[c] for c in scored], probabilities), strict=True
    ):
        header[column] = name
    for name, cells in split.carried.items():
        if cells.size == len(frame):
            name = "label" if name == "labels" else name
            frame[len(header)] = cells.reshape(-1)
            header.append(f"{name}_from_file" if name in header else name)
        elif cells.shape == scores.shape:
            frame = frame.join(pd.DataFrame(cells, frame.index).add_prefix(name))
            header += [f"label_{each}" for each in classes]
    if table is not None:
        frame = frame.reindex(range(table.length)) if table.length > len(frame) else frame

    if path.suffix.lower() == ".parquet":
        frame.set_axis(header, axis=1).to_parquet(path, engine="pyarrow", index=False)
        return
    for column in frame:
        if frame[column].dtype.kind not in "biuf":
            frame[column] = frame[column].astype(object).map(_as_text, na_action="ignore")
    # The cells that are kept have the table's decimal mark, so the scores take it too.
    decimal = "." if table is None else table.decimal
    separator = "\t" if path.suffix.lower() == ".tsv" else ";" if decimal == "," else ","
    header = list(map(as_text, header))
    frame.to_csv(path, sep=separator, decimal=decimal, header=header, index=False)


def other_columns(split: Split) -> dict[str, np.ndarray]:
    """A table's columns that are no scores, as arrays for an archive."""
    table: Table = split.table
    arrays = {}
    for column, cells in table.typed(_others(split)).items():
        name, numbers = table.names[column].strip() or f"column_{column}", table.numbers(column)
        is_label = split.read_as.get("labels") == [table.names[column]]
        is_weight = split.read_as.get("weights") == [table.names[column]]
        name = "labels" if is_label else "sample_weight" if is_weight else name
        as_numbers = (is_label or is_weight) and not np.isnan(numbers).any()
        name = f"{name}_{column}" if name in arrays else name
        arrays[name] = numbers if as_numbers else np.array([str(cell) for cell in cells])
    return arrays


def _others(split: Split) -> list[int]:
    return sorted(set(range(len(split.table.names))) - set(split.score_columns))


def _as_text(cell: Any) -> str:
    return as_text(str(cell))
