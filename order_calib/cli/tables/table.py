"""A table's cells, as numbers and as they were typed."""

import io
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import webencodings

from order_calib.cli import names
from order_calib.cli.tables import layout

# A spreadsheet runs a cell that starts like this. Apostrophes count, so that ours can be told.
_FORMULA = re.compile(r"['\s]*[-=+@]")
# Older versions of pandas drop a number's last digits unless asked, which can make a tie.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EVERY_DIGIT = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


class Table:
    """Rows with nothing in them are not in `frame`, whose index counts them all the same.

    Attributes:
        names: The header as typed, or each column's number where there is none.
        frame: Columns by number, each in the type that pandas found.
        length: The number of rows, with the empty ones.
    """

    path: Path
    names: list[str]
    frame: pd.DataFrame
    length: int
    has_header = True
    decimal = "."

    def typed(self, columns: Sequence[int]) -> pd.DataFrame:
        """The cells as the file has them."""
        return self.frame[list(columns)]

    def place(self, row: int) -> str:
        """Where a row is in the file, by its entry in the index."""
        return f"row {row}"

    def text(self, column: int) -> np.ndarray:
        """The cells as strings to compare, without outer spaces, and with accents joined."""
        cells = self.typed([column])[column]
        cells = cells.astype(object).where(cells.notna(), "")
        return np.array([unicodedata.normalize("NFC", str(c).strip()) for c in cells], object)

    def numbers(self, column: int) -> np.ndarray:
        """The cells in float64, with NaN for any that is no number."""
        if self.frame[column].dtype.kind in "iuf":
            return self.frame[column].to_numpy(np.float64, na_value=np.nan)
        other_mark = "," if self.decimal == "." else "."
        return np.array(
            [
                float(cell.replace(",", ".").replace("−", "-"))
                if layout.NUMBER.fullmatch(cell) and other_mark not in cell
                else np.nan
                for cell in self.text(column)
            ]
        )

    def refuse(self, wrong: np.ndarray, column: int, reason: str) -> None:
        """Raises for the first of a column's cells that is marked wrong."""
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(
                f"{self.path}: {self.place(self.frame.index[row])} has "
                f"{self.text(column)[row][:40]!r} in column {self.names[column][:40]!r}, {reason}"
            )

    def gaps(self) -> list[int]:
        """The empty rows that stand above a row with something in it."""
        return sorted(set(range(self.frame.index[-1])) - set(self.frame.index))

    def listed(self, columns: Sequence[int]) -> str:
        return names.listed([self.names[i] for i in columns])


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        try:
            frame = pd.read_parquet(path, engine="pyarrow")
        except ImportError:
            raise ImportError("Parquet files need pyarrow: pip install pyarrow") from None
        # Without a name, an index of plain row numbers says nothing.
        counts = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
        columns = []
        for name, cells in frame.reset_index(drop=counts, allow_duplicates=True).items():
            if len(cells) and isinstance(cells.iloc[0], np.ndarray) and names.is_one_score(name):
                rows = pd.DataFrame([[] if row is None else row for row in cells])
                columns += [(f"{name}[{i}]", part) for i, part in rows.items()]
            else:
                columns.append((str(name), cells))
        self.path, self.names, self.length = path, [name for name, _ in columns], len(frame)
        self.frame = pd.DataFrame(dict(enumerate(cells for _, cells in columns)))


class TextTable(Table):
    def __init__(self, path: Path, encoding: str) -> None:
        lines = _decode(path, encoding).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self._layout = found = layout.find_layout(lines)
        self.path, self.decimal, self.has_header = path, found.decimal, found.header is not None
        self.names = [as_typed(name) for name in found.header or map(str, range(found.width))]
        # pandas drops the surplus cells of a first row, so it gets a first row of our own, with
        # one column to spare.
        first = found.separator.join(map(str, range(found.width + 1)))
        self._bytes = "\n".join([first, "", *lines[found.start :]]).encode()
        self._typed: dict[int, pd.Series] = {}

        frame = self._parse(keep_default_na=False, na_values=[""], **_EVERY_DIGIT)
        words = [i for i in frame if frame[i].dtype.kind != "f"]
        self._typed = dict(self._parse(usecols=words, dtype=str, na_filter=False).items())
        empty, breaks = frame.isna().to_numpy(copy=True), np.zeros(len(frame), int)
        for i, cells in self._typed.items():
            empty[:, i] = cells.str.strip() == ""
            breaks += cells.str.count("\n").to_numpy(int)
        numbers = found.start + np.arange(len(frame)) + breaks.cumsum() - breaks
        self._check_widths(lines, numbers, breaks, empty)

        # An empty line is no row, unless an empty cell would look the same.
        is_row = np.array([bool(lines[number].strip(" ")) for number in numbers], bool)
        filled = ~empty.all(1)
        if found.width == 1 and filled.any():
            is_row[filled.argmax() : np.flatnonzero(filled)[-1]] = True
        self._filled, self._lines, self.length = filled, numbers[is_row] + 1, int(is_row.sum())
        self.frame = frame.iloc[filled, :-1].set_axis(np.flatnonzero(filled[is_row]))

    def _parse(self, **options: object) -> pd.DataFrame:
        found = self._layout
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)
                frame = pd.read_csv(
                    io.BytesIO(self._bytes),
                    sep=r"\s+" if found.separator == " " else found.separator,
                    decimal=found.decimal,
                    skipinitialspace=found.padded,
                    skip_blank_lines=False,
                    **options,
                )
        except pd.errors.ParserError as error:
            if match := re.search(r"in line (\d+), saw (\d+)", str(error)):
                raise self._ragged(int(match[1]) - 2 + found.start, int(match[2])) from None
            if match := re.search(r"inside string starting at row (\d+)", str(error)):
                line = int(match[1]) - 1 + found.start
                raise ValueError(f"line {line} opens a quotation that never ends.") from None
            raise
        return frame.iloc[1:].rename(columns=int)

    def _check_widths(
        self, lines: list[str], numbers: np.ndarray, breaks: np.ndarray, empty: np.ndarray
    ) -> None:
        """pandas pads a short row, whose cells may then stand under the wrong names."""
        found = self._layout
        last = max([i for i, name in enumerate(self.names) if name.strip()], default=0)
        for row in np.flatnonzero(~empty[:, -1] | (empty[:, last] & ~empty.all(1))):
            own = lines[numbers[row] : numbers[row] + breaks[row] + 1]
            count = len(layout.cells_of(own, found.separator, found.padded)[0].cells)
            if count <= last or not empty[row, -1]:
                raise self._ragged(numbers[row] + 1, count)

    def _ragged(self, line: int, count: int) -> ValueError:
        return ValueError(
            f"line {line} has {count} cells, and the table has {self._layout.width} columns. Only "
            "rows may follow the header, and text that holds a separator needs quotes."
        )

    def typed(self, columns: Sequence[int]) -> pd.DataFrame:
        if missing := [i for i in columns if i not in self._typed]:
            self._typed |= dict(self._parse(usecols=missing, dtype=str, na_filter=False).items())
        cells = {i: list(map(as_typed, self._typed[i][self._filled])) for i in columns}
        return pd.DataFrame(cells, self.frame.index, dtype=object)

    def place(self, row: int) -> str:
        return f"line {self._lines[row]}"


def read_table(path: Path, encoding: str) -> Table:
    try:
        is_parquet = path.suffix.lower() == ".parquet"
        table = ParquetTable(path) if is_parquet else TextTable(path, encoding)
        if table.frame.empty:
            raise ValueError("there are no rows under the header.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return table


def _decode(path: Path, encoding: str) -> str:
    try:
        text, _ = webencodings.decode(path.read_bytes(), encoding, errors="strict")
    except LookupError:
        raise ValueError(f"--encoding must be one like cp1252, and it is {encoding!r}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not {error.encoding.upper()} text. Save the file as 'CSV "
            "UTF-8', or name its encoding, as in --encoding cp1252."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"line {line} holds a NUL character, which is no text. For UTF-16 with no byte-order "
            "mark, pass --encoding utf-16le."
        )
    return str(text)


def as_text(cell: str) -> str:
    """Adds the apostrophe that keeps a spreadsheet from running a cell."""
    return (
        f"'{cell}" if _FORMULA.match(cell) and not layout.NUMBER.fullmatch(cell.strip()) else cell
    )


def as_typed(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell
