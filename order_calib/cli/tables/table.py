"""A table's cells as its file has them, and as numbers and text."""

import contextlib
import dataclasses
import functools
import json
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from order_calib.cli import names

TEXT = pa.large_string()


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def as_json(values: list) -> pa.Array:
    """Values of any kinds as text. Those that are text stay as they are."""
    texts = (v if isinstance(v, str | None) else json.dumps(v, default=str) for v in values)
    return pa.array(texts, TEXT)


def spelled(cells: pa.Array) -> pa.Array:
    """Cells of any type as text, which is empty for a null."""
    try:
        text = cells.cast(TEXT)
    except pa.ArrowException:  # lists, records and bytes
        text = as_json(cells.to_pylist())
    if pa.types.is_floating(cells.type):
        text = pc.replace_substring_regex(text, r"^-?\d+$", r"\0.0")
    elif cells.type == pa.bool_():
        text = pc.utf8_capitalize(text)
    return text.fill_null("")


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


@dataclasses.dataclass(eq=False)
class Column:
    """One column of a table.

    Attributes:
        decimal: The decimal mark, if the cells are text because their file has no types.
        entries: What the cells hold, one after the other, if they are lists. Or else the cells.
        lengths: How many entries each cell holds, if they are lists.
        is_ragged: Whether those lengths differ.
        width: How many scores a row would have: one, or the length that lists are padded to.
    """

    name: str
    cells: pa.Array
    decimal: str | None = None

    def __post_init__(self) -> None:
        self.entries = self.cells
        self.lengths = None
        self.is_ragged = False
        self.width = 1
        lists = self.cells
        if isinstance(lists, pa.FixedShapeTensorArray) and len(lists.type.shape) == 1:
            lists = lists.storage
        elif pa.types.is_struct(lists.type) and lists.type.get_field_index("indices") >= 0:
            is_dense = lists.field("indices").null_count == len(lists)  # one of Spark's vectors
            lists = pc.struct_field(lists, "values") if is_dense else lists
        with contextlib.suppress(pa.ArrowException):
            lengths = pc.list_value_length(lists)
            is_ragged = pc.count_distinct(lengths).as_py() > 1
            # Whole numbers in lists of different lengths are tokens, and no scores.
            if not is_ragged or pa.types.is_floating(lists.type.value_type):
                self.entries = lists.flatten()
                self.lengths = lengths.fill_null(0).to_numpy()
                self.is_ragged = is_ragged
                self.width = self.lengths.max()

    def text(self) -> np.ndarray:
        """The cells as strings to compare, without outer spaces, and with accents joined."""
        cells = spelled(self.cells).dictionary_encode()
        words = [unicodedata.normalize("NFC", w.strip()) for w in cells.dictionary.to_pylist()]
        return np.array(words, object)[cells.indices.to_numpy()]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The entries in float64, with NaN for any that is no number."""
        with contextlib.suppress(pa.ArrowException):
            if self.decimal != "," and self.entries.type != pa.bool_():
                return _floats(self.entries)
        text = pc.replace_substring(pc.utf8_trim_whitespace(spelled(self.entries)), "−", "-")
        pattern = names.NUMBER.pattern.replace("[.,]", f"[{self.decimal or '.'}]")
        numbers = pc.if_else(matches(text, pattern), text, None)
        return _floats(pc.replace_substring(numbers, ",", "."))

    def scores(self) -> np.ndarray:
        """The numbers as (rows, width). Short lists are padded with masks."""
        if self.lengths is None:
            return self.numbers[:, None]
        present = np.arange(self.width) < self.lengths[:, None]
        scores = np.full(present.shape, -np.inf)
        scores[present] = self.numbers
        return scores

    def titles(self) -> list[str]:
        """A name for each of the scores in a row."""
        if self.lengths is None:
            return [self.name.strip()]
        return [f"{self.name}[{i}]" for i in range(self.width)]

    def is_blank(self) -> np.ndarray:
        if self.decimal is None:
            return np.asarray(self.cells.is_null())
        return np.asarray(pc.equal(pc.utf8_trim_whitespace(self.cells), "").fill_null(True))

    def take(self, rows: np.ndarray) -> "Column":
        """Some of the cells, with a blank one for a row of -1."""
        kind = self.cells.type
        cells = self.cells.cast(TEXT if kind == pa.string_view() else kind)  # views have no take
        return Column(self.name, cells.take(pa.array(rows, mask=rows < 0)).cast(kind), self.decimal)


Columns = list[Column]


@dataclasses.dataclass
class Table:
    """Columns, less the rows that have nothing in them.

    Attributes:
        lines: The line of each row, in a file that has lines.
        unquoted_separator: The separator of a text whose quotes are part of its cells.
        schema: That of a Parquet file.
        filled: For each row of the columns, its place in the file.
        rows: For each row of the file, its place in the columns, or -1 if it is empty.
        gap: A sentence that names the first empty row between others, if there is one.
        roles: The columns that have each role of `names.OPTIONS`.
    """

    path: Path
    columns: Columns
    lines: Sequence[int] = ()
    has_header: bool = True
    unquoted_separator: str = ""
    schema: pa.Schema | None = None

    def __post_init__(self) -> None:
        is_filled = np.False_
        for column in self.columns:
            if not is_filled.all():
                is_filled = is_filled | ~column.is_blank()
        if not is_filled.any():
            raise ValueError("there are no rows under the header.")
        self.filled = np.flatnonzero(is_filled)
        self.rows = np.where(is_filled, is_filled.cumsum() - 1, -1)
        self.gap = ""
        if self.filled[-1] >= len(self.filled):
            self.gap = f"{self.place(int(is_filled.argmin()))} is empty."
        if not is_filled.all():
            self.columns = [column.take(self.filled) for column in self.columns]
        self.roles: dict[str, Columns] = {role: [] for role in names.OPTIONS}

    def free(self) -> Columns:
        """The columns with no role. One of segments may have another."""
        taken = {c for role, found in self.roles.items() if role != "segments" for c in found}
        return [column for column in self.columns if column not in taken]

    def place(self, row: int) -> str:
        """Where a row of the file is, counting the empty ones."""
        return f"{self.path}: line {self.lines[row]}" if self.lines else f"{self.path}: row {row}"

    def refuse(self, column: Column, wrong: np.ndarray, reason: str) -> None:
        """Raises for the first of a column's cells that is marked wrong."""
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(
                f"{self.place(self.filled[row])} has {column.text()[row][:40]!r} in column "
                f"{column.name!r}, {reason}"
            )


def columns_of(titles: Iterable[str], values: np.ndarray) -> Columns:
    """From an array of (rows, columns)."""
    return list(map(Column, titles, map(pa.array, values.T)))


def names_of(columns: Columns) -> list[str]:
    return [column.name for column in columns]


def titles(columns: Columns) -> list[str]:
    """A name for each score that a row of these columns holds."""
    return [title for column in columns for title in column.titles()]


def listed(columns: Columns) -> str:
    return names.listed(names_of(columns))
