"""Reads and writes Parquet, whose columns keep their types."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet

from order_calib.cli.tables.table import Column, Table, matches, spelled

# Text becomes the first type that holds all of it. 007 is no number, and nor is a long row of
# digits that a float would round.
_SPELLINGS = {
    pa.int64(): r"0|-?[1-9]\d*",
    pa.uint64(): r"0|[1-9]\d*",
    pa.float64(): r"(?i)-?((0|[1-9]\d{0,14})(\.\d+)?(e[-+]?[0-2]?\d?\d)?|inf|nan)",
    pa.bool_(): r"(?i)true|false",
}


def read(path: Path) -> Table:
    """A file, or a folder of parts with every column that any of them has."""
    parts = pyarrow.dataset.dataset(path, partitioning="hive" if path.is_dir() else None)
    schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
    table = parts.replace_schema(pa.unify_schemas(schemas)).to_table()
    # pandas keeps an evenly spaced index in the metadata alone.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == len(table) and (index["name"] or ids != range(len(table))):
                table = table.append_column(str(index["name"] or "index"), pa.array(ids))
    cells = (column.combine_chunks() for column in table.columns)
    return Table(path, list(map(Column, table.column_names, cells)), schema=table.schema)


def typed(column: Column) -> pa.Array:
    """The cells in their own type. Text takes one only if different cells stay different."""
    if column.decimal is None:
        return column.cells
    text = pc.if_else(column.is_blank(), None, pc.utf8_trim_whitespace(column.cells))
    for kind, spelling in _SPELLINGS.items():
        if pc.all(matches(text, spelling.replace(r"\.", f"[{column.decimal}]"))).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                cells = pc.replace_substring(text, ",", ".").cast(kind)
                if pc.count_distinct(cells) == pc.count_distinct(text):
                    return cells
    return column.cells


def as_array(column: Column) -> np.ndarray:
    """For NumPy, which has no null: a column that has any becomes text."""
    cells = typed(column)
    is_plain = pa.types.is_primitive(cells.type) and not cells.null_count
    return (cells if is_plain else spelled(column.cells)).to_numpy(zero_copy_only=False)


def write(path: Path, columns: Sequence[Column], source: Table) -> None:
    table = pa.table(list(map(typed, columns)), [column.name for column in columns])
    # pandas finds its own types and its index again in the metadata, less that of the scores.
    if about := source.schema and source.schema.pandas_metadata:
        scores = [column.name for column in source.roles["scores"]]
        about["columns"] = [c for c in about["columns"] if c.get("field_name") not in scores]
        about["index_columns"] = [name for name in about["index_columns"] if isinstance(name, str)]
        about["column_indexes"] = []
        table = table.replace_schema_metadata({"pandas": json.dumps(about)})
    pyarrow.parquet.write_table(table, path)
