"""Finds, from the first lines of a text, where its table starts and how it is written."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from order_calib.cli import names

_HEAD_LINES, _LONGEST_CELL = 60, 2**31 - 1
_SEPARATORS = "\t;,| "  # a space stands for any run of spaces
_IN_A_ROW = re.compile(r"(?i)-\d+|-?\d*[.,]\d+(e.*)?|#?n/?a|null|none")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class Layout(NamedTuple):
    dialect: dict[str, Any]  # for csv.reader
    decimal: str
    header: list[str] | None
    start: int  # the number of lines above the first row
    width: int
    numeric: list[int]


def records(lines: Sequence[str], first: int, **dialect: Any) -> Iterator[tuple[int, int, list]]:
    """The line on which each record starts, the line after it, and its cells."""
    csv.field_size_limit(_LONGEST_CELL)
    rest, start = itertools.islice(lines, first, None), first
    reader = csv.reader(map(str.strip, rest) if dialect["delimiter"] == " " else rest, **dialect)
    try:
        for cells in reader:
            yield start, (start := first + reader.line_num), cells
    except csv.Error:
        raise ValueError(f"line {start + 1} opens a quotation that does not close.") from None


def find_layout(lines: Sequence[str], quoting: int) -> Layout:
    """Takes the dialect in which a header fits the rows, and the most cells are numbers."""
    head = [line.removeprefix("# ") for line in lines[:_HEAD_LINES]]  # numpy.savetxt's header
    readings = [_read_as(head, separator, quoting) for separator in _SEPARATORS]
    if not any(readings):
        raise ValueError(f"there is no table in the first {_HEAD_LINES} lines.")
    return max(filter(None, readings), key=lambda reading: reading[0])[1]


def _read_as(lines: list[str], separator: str, quoting: int) -> tuple[tuple, Layout] | None:
    padding = re.compile(f'[^{separator}][{separator}] +"[^{separator}"\r\n]')
    padded = separator == " " or (quoting != csv.QUOTE_NONE and any(map(padding.search, lines)))
    dialect = {"delimiter": separator, "skipinitialspace": padded, "quoting": quoting}
    found = [record for record in records(lines, 0, **dialect) if "".join(record[2]).strip()]
    if not found:
        return None
    counts = Counter(len(cells) for _, _, cells in reversed(found))
    # Titles and notes are narrower than the table, or fewer than its rows.
    width = max(counts, key=lambda n: (counts[n] > 1 or n == len(found[-1][2]), n * counts[n]))
    rows = [cells for _, _, cells in found if len(cells) == width]
    sample = rows[len(rows) // 2 :]
    numeric = [i for i in range(width) if 2 * sum(is_number(c[i]) for c in sample) >= len(sample)]
    if separator == " " and 2 * len(numeric) <= width:
        return None
    header, start = _header(found, rows, numeric, separator == " ")
    numbers = [row[i].strip() for row in rows for i in numeric if is_number(row[i])]
    commas, points = ([cell for cell in numbers if mark in cell] for mark in ",.")
    could_be_thousands = separator != ";" and all(map(_THOUSANDS.fullmatch, commas))
    decimal = "," if len(commas) > len(points) and not could_be_thousands else "."
    merit = (1, bool(header), len(numeric) * len(rows), -width) if numeric else (0, width > 1)
    return (*merit, len(rows)), Layout(dialect, decimal, header, start, width, numeric)


def _header(
    found: list[tuple], rows: list[list[str]], numeric: list[int], spaced: bool
) -> tuple[list[str] | None, int]:
    """The line with the most names above the first full row, and where the rows start."""
    width, candidates = len(rows[0]), list[tuple[tuple[bool, int], int, list[str]]]()
    full = [row for row in rows if all(is_number(row[i]) for i in numeric)]
    if not numeric:  # as in a file of labels
        full = [row for row in full if any(row[1:]) or width == 1]
    for _, end, cells in found:
        words = [cell for cell in cells if cell.strip()]
        if full and cells is full[0]:
            named = _numbers_classes(full, numeric) if numeric else width > 1 or _has_role(words)
            if named and not any(rank[0] or rank[1] >= width for rank, _, _ in candidates):
                return cells, end
            break
        if len(cells) == width - 1 and _has_role(words) and any(row[-1] for row in rows):
            cells = ["", *cells]  # R has no name for the names of rows
        under = [cells[i] for i in numeric if i < len(cells)]
        among = under if any(map(is_number, words)) else words
        is_row = any(_IN_A_ROW.fullmatch(cell.strip()) for cell in among)
        if _has_role(among) or (not is_row and (width == 1 or "".join(cells[1:]).strip())):
            fits = not any(cells[width:]) and not any(any(row[len(cells) :]) for row in rows)
            candidates.append(((fits and _has_role(among), fits * len(set(words))), end, cells))
    rank, end, cells = max(candidates, default=((False, 0), 0, []))
    if rank[1]:
        return (cells + [""] * width)[:width], end
    # A line that is nearly a row or a header is read as a row, so that it is refused by number.
    near = (start for start, _, c in found if len(c) == width or (len(c) > 1 and not spaced))
    return None, next(near, 0)


def _numbers_classes(rows: list[list[str]], numeric: list[int]) -> bool:
    """Whether the first row of numbers names its columns, as pandas does with 0, 1, 2."""
    first, *rest = ([row[i].strip() for i in numeric] for row in rows)
    counts = first == [str(i) for i in range(len(first))]
    if counts and len(first) == len(rows[0]) > 1:
        return bool(rest) and first not in rest
    whole_below = not rest or any(cell.lstrip("-").isdigit() for row in rest for cell in row)
    return not whole_below and (counts or len(set(filter(str.isdigit, first))) == len(first) > 1)


def _has_role(cells: list[str]) -> bool:
    return any(names.kind(cell) for cell in cells if cell.strip() not in ("", "#"))


def is_number(cell: str) -> bool:
    return names.NUMBER.fullmatch(cell.strip()) is not None
