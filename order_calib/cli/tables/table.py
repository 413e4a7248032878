"""A table's cells as its file has them, and as numbers and text."""

import contextlib
import dataclasses
import functools
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from order_calib.cli import names

TEXT = pa.large_string()


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def spelled(cells: pa.Array) -> pa.Array:
    """Cells of any type as text, which is empty for a null."""
    try:
        text = cells.cast(TEXT)
    except pa.ArrowException:  # lists, records and bytes
        values = cells.to_pylist()
        text = pa.array([v if v is None else json.dumps(v, default=str) for v in values], TEXT)
    if pa.types.is_floating(cells.type):
        text = pc.replace_substring_regex(text, r"^-?\d+$", r"\0.0")
    return (pc.utf8_capitalize(text) if cells.type == pa.bool_() else text).fill_null("")


@dataclasses.dataclass(eq=False)
class Column:
    name: str
    cells: pa.Array
    # The decimal mark of a text file, whose cells are all text. Other files have types.
    decimal: str | None = None

    def text(self) -> np.ndarray:
        """The cells as strings to compare, without outer spaces, and with accents joined."""
        cells = spelled(self.cells).dictionary_encode()
        words = [unicodedata.normalize("NFC", w.strip()) for w in cells.dictionary.to_pylist()]
        return np.array(words, object)[cells.indices.to_numpy()]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The cells in float64, with NaN for any that is no number. A list gives a second axis."""
        cells = self.cells
        if pa.types.is_struct(cells.type) and cells.type.get_field_index("indices") >= 0:
            is_dense = cells.field("indices").null_count == len(cells)  # one of Spark's vectors
            cells = pc.struct_field(cells, "values") if is_dense else cells
        with contextlib.suppress(pa.ArrowException, ValueError):
            (width,) = pc.list_value_length(cells).drop_null().unique().to_pylist()
            values = np.full((len(cells), width), np.nan)
            values[np.asarray(cells.is_valid())] = _floats(cells.flatten()).reshape(-1, width)
            return values
        with contextlib.suppress(pa.ArrowException):
            if self.decimal != "," and cells.type != pa.bool_():
                return _floats(cells)
        text = pc.replace_substring(pc.utf8_trim_whitespace(spelled(cells)), "−", "-")
        pattern = names.NUMBER.pattern.replace("[.,]", f"[{self.decimal or '.'}]")
        numbers = pc.if_else(matches(text, pattern), text, None)
        return _floats(pc.replace_substring(numbers, ",", "."))

    @property
    def parts(self) -> list[str]:
        """A name for each number that a cell holds."""
        if not pa.types.is_nested(self.cells.type) or self.numbers.ndim == 1:
            return [self.name.strip()]
        return [f"{self.name}[{i}]" for i in range(self.numbers.shape[1])]

    def is_blank(self) -> np.ndarray:
        if self.decimal is None:
            return np.asarray(self.cells.is_null())
        return np.asarray(pc.equal(pc.utf8_trim_whitespace(self.cells), "").fill_null(True))

    def take(self, rows: np.ndarray) -> "Column":
        """Some of the cells, with a blank one for a row of -1."""
        return Column(self.name, self.cells.take(pa.array(rows, mask=rows < 0)), self.decimal)


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


@dataclasses.dataclass
class Table:
    """Rows with nothing in them are taken out of the columns."""

    path: Path
    columns: list[Column]
    # The line of each row in a text, and its separator if its quotes are part of its cells.
    lines: Sequence[int] = ()
    has_header: bool = True
    unquoted: str = ""
    schema: pa.Schema | None = None

    def __post_init__(self) -> None:
        filled = np.zeros(len(self.columns[0].cells) if self.columns else 0, bool)
        for column in self.columns:
            filled |= filled.all() or ~column.is_blank()
        if not filled.any():
            raise ValueError("there are no rows under the header.")
        # For each row of the file, its place in the columns or -1, and the reverse.
        self.rows, self.filled = np.where(filled, filled.cumsum() - 1, -1), np.flatnonzero(filled)
        gaps = np.flatnonzero(~filled[: self.filled[-1]])
        self.gap = f"{self.place(gaps[0])} is empty." if len(gaps) else ""
        self.columns = self.columns if filled.all() else [c.take(self.filled) for c in self.columns]
        self.roles: dict[str, list[Column]] = {role: [] for role in names.OPTIONS}

    def free(self) -> list[Column]:
        """The columns with no role. One of segments may have another."""
        taken = {c for role, found in self.roles.items() if role != "segments" for c in found}
        return [column for column in self.columns if column not in taken]

    def place(self, row: int) -> str:
        """Where a row of the file is, counting the empty ones."""
        return f"{self.path}: " + (f"line {self.lines[row]}" if self.lines else f"row {row}")

    def refuse(self, column: Column, wrong: np.ndarray, reason: str) -> None:
        """Raises for the first of a column's cells that is marked wrong."""
        for row in np.flatnonzero(wrong)[:1]:
            place, cell = self.place(self.filled[row]), column.text()[row][:40]
            raise ValueError(f"{place} has {cell!r} in column {column.name!r}, {reason}")


def titles(columns: Sequence[Column]) -> list[str]:
    """A name for each number that a row of these columns holds."""
    return [part for column in columns for part in column.parts]
