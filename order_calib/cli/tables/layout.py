"""Finds, from the first lines of a text, where its table starts and how it is written."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from order_calib.cli import names

_HEAD_LINES = 60
_LONGEST_CELL = 2**31 - 1
_SEPARATORS = "\t;,| "  # a space stands for any run of spaces
# A cell that no header has.
_ONLY_IN_A_ROW = re.compile(r"(?i)-\d+|-?\d*[.,]\d+(e.*)?|#?n/?a|null|none")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")

Lines = list[str]
Row = list[str]
# The line on which a record starts, the line after it, and its cells.
Record = tuple[int, int, Row]


class Layout(NamedTuple):
    merit: tuple  # how well it suits the lines
    dialect: dict[str, Any]  # for csv.reader
    decimal: str
    header: Row | None
    start: int  # the number of lines above the first row
    width: int
    numeric: list[int]  # the columns that hold mostly numbers


def records(lines: Lines, start: int, **dialect: Any) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    skipped = start
    rest = itertools.islice(lines, skipped, None)
    reader = csv.reader(map(str.strip, rest) if dialect["delimiter"] == " " else rest, **dialect)
    try:
        for cells in reader:
            end = skipped + reader.line_num
            yield start, end, cells
            start = end
    except csv.Error:
        raise ValueError(f"line {start + 1} opens a quotation that does not close.") from None


def find_layout(lines: Lines, quoting: int) -> Layout:
    """Takes the dialect in which a header fits the rows, and the most cells are numbers."""
    head = [line.removeprefix("# ") for line in lines[:_HEAD_LINES]]  # numpy.savetxt's header
    layouts = [found for each in _SEPARATORS if (found := _layout(head, each, quoting))]
    if not layouts:
        raise ValueError(f"there is no table in the first {_HEAD_LINES} lines.")
    return max(layouts, key=lambda layout: layout.merit)


def _layout(lines: Lines, separator: str, quoting: int) -> Layout | None:
    """How the lines read with this separator."""
    is_spaced = separator == " "
    space_before_a_quote = re.compile(f'[^{separator}][{separator}] +"[^{separator}"\r\n]')
    is_padded = quoting != csv.QUOTE_NONE and any(map(space_before_a_quote.search, lines))
    dialect = {
        "delimiter": separator,
        "skipinitialspace": is_spaced or is_padded,
        "quoting": quoting,
    }
    found = [record for record in records(lines, 0, **dialect) if "".join(record[2]).strip()]
    if not found:
        return None
    # Titles and notes are narrower than the table, or fewer than its rows. A width that occurs once
    # counts only if it is that of the last line.
    widths = [len(cells) for _, _, cells in reversed(found)]
    counts = Counter(widths)
    width = max(counts, key=lambda n: (counts[n] > 1 or n == widths[0], n * counts[n]))
    rows = [cells for _, _, cells in found if len(cells) == width]
    lower = rows[len(rows) // 2 :]
    numeric = [i for i in range(width) if 2 * sum(is_number(r[i]) for r in lower) >= len(lower)]
    if is_spaced and 2 * len(numeric) <= width:  # prose has spaces too
        return None

    header, start = _header(found, rows, numeric)
    if not header:
        # A line that is nearly a row or a header is read as a row, so that it is refused by number.
        start = next(
            line
            for line, _, cells in found
            if len(cells) == width or (len(cells) > 1 and not is_spaced)
        )
    numbers = [row[i].strip() for row in rows for i in numeric if is_number(row[i])]
    commas = [cell for cell in numbers if "," in cell]
    points = sum("." in cell for cell in numbers)
    could_be_thousands = separator != ";" and all(map(_THOUSANDS.fullmatch, commas))
    decimal = "," if len(commas) > points and not could_be_thousands else "."
    if numeric:
        merit: tuple = (True, bool(header), len(numeric) * len(rows), -width, len(rows))
    else:
        merit = (False, width > 1, len(rows))
    return Layout(merit, dialect, decimal, header, start, width, numeric)


def _header(found: list[Record], rows: list[Row], numeric: list[int]) -> tuple[Row | None, int]:
    """The line with the most names above the first full row, and the number of the next line."""
    width = len(rows[0])
    if numeric:
        full = [row for row in rows if all(is_number(row[i]) for i in numeric)]
    else:  # as in a file of labels
        full = [row for row in rows if any(row[1:]) or width == 1]
    # The best line so far, and its merit: whether it names a role, and how many names it has.
    header = None
    start = 0
    merit = (False, 1)
    for _, end, cells in found:
        words = [cell for cell in cells if cell.strip()]
        if full and cells is full[0]:
            # What looks like the first row may be the header, unless a good one stands above it.
            if numeric:
                has_names = _numbers_classes(full, numeric)
            else:
                has_names = width > 1 or _has_role(words)
            if has_names and (not header or merit < (False, width)):
                return cells, end
            break
        if len(cells) == width - 1 and _has_role(words) and any(row[-1] for row in rows):
            cells = ["", *cells]  # R has no name for the names of rows
        # In a line with numbers, only the cells over the table's numbers tell a header from a row.
        telling = words
        if any(map(is_number, words)):
            telling = [cells[i] for i in numeric if i < len(cells)]
        is_row = any(_ONLY_IN_A_ROW.fullmatch(cell.strip()) for cell in telling)
        is_title = width > 1 and not "".join(cells[1:]).strip()
        fits = not any(cells[width:]) and not any(any(row[len(cells) :]) for row in rows)
        own_merit = (_has_role(telling), len(set(words)))
        if fits and own_merit >= merit and (_has_role(telling) or not (is_row or is_title)):
            header = (cells + [""] * width)[:width]
            start = end
            merit = own_merit
    return header, start


def _numbers_classes(rows: list[Row], numeric: list[int]) -> bool:
    """Whether the first row of numbers names its columns, as pandas does with 0, 1, 2."""
    first, *rest = ([row[i].strip() for i in numeric] for row in rows)
    counts_from_0 = first == list(map(str, range(len(first))))
    if not rest:
        return False
    if counts_from_0 and len(first) == len(rows[0]) > 1:
        return first not in rest
    are_different_numbers = len(set(filter(str.isdigit, first))) == len(first) > 1
    is_any_whole_below = any(cell.lstrip("-").isdigit() for row in rest for cell in row)
    return (counts_from_0 or are_different_numbers) and not is_any_whole_below


def _has_role(cells: Row) -> bool:
    return any(names.kind(cell) for cell in cells if cell.strip() not in ("", "#"))


def is_number(cell: str) -> bool:
    return bool(names.NUMBER.fullmatch(cell.strip()))
