"""Reads and writes Parquet, whose columns keep their types."""

import contextlib
import json
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet

from order_calib.cli.tables.table import TEXT, Column, Columns, Table, names_of, spelled

# A partition's value if it has none.
_NULL = "__HIVE_DEFAULT_PARTITION__"


def read(path: Path) -> Table:
    """A file, or a folder of parts with every column that any of them has."""
    root = path.resolve()
    files = sorted(pyarrow.dataset.dataset(root).files, key=_by_numbers)
    parts = [pyarrow.parquet.ParquetFile(file).read() for file in files]
    table = pa.concat_tables(parts or [pa.table({})], promote_options="permissive")
    columns = list(map(Column, table.column_names, map(pa.ChunkedArray.combine_chunks, table)))

    # A folder such as day=007 gives its parts a column, which is text as in a CSV file.
    partitions = pa.Table.from_pylist([_partition(Path(file).relative_to(root)) for file in files])
    for name in partitions.column_names:
        if name not in table.column_names:
            values = Column(name, partitions[name].combine_chunks().cast(TEXT), ".")
            columns.append(values.take(np.arange(len(parts)).repeat(list(map(len, parts)))))

    # pandas keeps an evenly spaced index in the metadata alone.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == len(table) and (index["name"] or ids != range(len(table))):
                columns.append(Column(str(index["name"] or "index"), pa.array(ids)))
    return Table(path, columns, schema=table.schema)


def _by_numbers(file: str) -> list[str | int]:
    """A key that puts part.2 before part.10."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", file)]


def _partition(file: Path) -> dict[str, str | None]:
    pairs = re.findall(r"([^/=]+)=([^/]*)/", file.as_posix())
    return {key: None if value == _NULL else urllib.parse.unquote(value) for key, value in pairs}


def typed(column: Column) -> pa.Array:
    """The cells in their own type. Text takes one only if writing that gives the text back."""
    if column.decimal is None:
        return column.cells
    text = pc.if_else(column.is_blank(), None, pc.utf8_trim_whitespace(column.cells))
    for kind in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with contextlib.suppress(pa.ArrowInvalid):
            cells = pc.replace_substring(text, ",", ".").cast(kind)
            for spelling in _spellings(cells):
                if pc.all(
                    pc.equal(pc.replace_substring(spelling, ".", column.decimal), text)
                ).as_py():
                    return cells
    return column.cells


def _spellings(cells: pa.Array) -> Iterator[pa.Array]:
    """The ways in which programs write these numbers, or truth values, without losing any."""
    yield spelled(cells)  # 1.0, 0.00001 and True
    yield cells.cast(TEXT)  # 1, 0.00001 and true
    yield pc.utf8_upper(cells.cast(TEXT))  # TRUE
    yield pa.array(np.asarray(cells).astype(str))  # 1.0 and 1e-05


def as_array(column: Column) -> np.ndarray:
    """For NumPy, which has no null: a column that has any becomes text."""
    cells = typed(column)
    is_plain = pa.types.is_primitive(cells.type) and not cells.null_count
    return np.asarray(cells if is_plain else spelled(column.cells))


def write(path: Path, columns: Columns, source: Table) -> None:
    table = pa.table(list(map(typed, columns)), names_of(columns))
    # pandas finds its own types and its index again in the metadata, less that of the scores.
    if about := source.schema and source.schema.pandas_metadata:
        scores = names_of(source.roles["scores"])
        about["columns"] = [c for c in about["columns"] if c.get("field_name") not in scores]
        about["index_columns"] = [name for name in about["index_columns"] if isinstance(name, str)]
        about["column_indexes"] = []
        table = table.replace_schema_metadata({"pandas": json.dumps(about)})
    pyarrow.parquet.write_table(table, path)
