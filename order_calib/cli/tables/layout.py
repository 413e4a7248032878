"""Finds, from the first lines of a text, where its table starts and how it is written."""

import csv
import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from order_calib.cli import names

HEAD_LINES = 60
NUMBER = re.compile(r"[-+−]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)", re.I)
_LONGEST_CELL = 2**31 - 1
_SEPARATORS = ("\t", ";", ",", "|", " ")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclasses.dataclass
class Layout:
    separator: str  # a space stands for any run of spaces
    padded: bool  # whether spaces after a separator belong to it
    decimal: str
    header: list[str] | None
    start: int  # the number of lines above the first row
    width: int


class _Record(NamedTuple):
    start: int
    end: int
    cells: list[str]


def find_layout(lines: Sequence[str]) -> Layout:
    """Takes the separator under which a header fits the rows, and the most cells are numbers."""
    if not any(line.strip() for line in lines):
        raise ValueError("the file is empty.")
    head = [line.removeprefix("# ") for line in lines[:HEAD_LINES]]  # numpy.savetxt's header
    readings = [r for s in _SEPARATORS if (r := _read_as(head, s)) is not None]
    if not readings:
        raise ValueError(f"there is no table in the first {HEAD_LINES} lines.")
    _, layout, records = max(readings, key=lambda reading: reading[0])
    if layout.header is None:
        _check_without_header(layout, records)
    return layout


def cells_of(lines: Sequence[str], separator: str, padded: bool) -> list[_Record]:
    """The records that have anything in them."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded)
    records, start = [], 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            records.append(_Record(start, reader.line_num, cells))
        start = reader.line_num
    return records


def _read_as(
    lines: Sequence[str], separator: str
) -> tuple[tuple[int, ...], Layout, list[_Record]] | None:
    padded = separator == " " or any(
        re.search(f'(^|[^{separator}])[{separator}] +"[^{separator}"]', line) for line in lines
    )
    records = cells_of(lines, separator, padded)
    if not records:
        return None
    counts = Counter(len(record.cells) for record in reversed(records))
    # Titles and notes are narrower than the table, or fewer than its rows.
    width = max(counts, key=lambda n: (counts[n] > 1 or n == len(records[-1].cells), n * counts[n]))
    rows = [record for record in records if len(record.cells) == width]
    sample = [row.cells for row in rows[len(rows) // 2 :]]
    numeric = [i for i in range(width) if 2 * sum(_is_number(c[i]) for c in sample) >= len(sample)]
    if separator == " " and 2 * len(numeric) <= width:
        return None

    header = _header(records, rows, numeric)
    if header is None:
        near_rows = (r for r in records if 2 * sum(map(_is_number, r.cells)) > len(numeric))
        start = next(near_rows, rows[0]).start if numeric else rows[0].start
    else:
        start = header.end
    cells = [row.cells[i].strip() for row in rows if row.start >= start for i in numeric]
    layout = Layout(separator, padded, _decimal(cells, separator), None, start, width)
    if header is not None:
        # R's header has no name for the names of rows.
        layout.header = [""] * (width - len(header.cells)) + header.cells
    if not numeric:
        return (0, width > 1, len(rows)), layout, records
    return (1, header is not None, len(numeric) * len(rows), -width), layout, records


def _header(records: list[_Record], rows: list[_Record], numeric: list[int]) -> _Record | None:
    width = len(rows[0].cells)
    if not numeric:
        first = names.fold(rows[0].cells[0])
        alone = all(names.fold(row.cells[0]) != first for row in rows[1:])
        named = [row for row in rows[:3] if any(row.cells[1:])]
        if width > 1:
            return named[0] if named else None
        return rows[0] if first in names.ROLES and alone else None

    filled = [row for row in rows if all(_is_number(row.cells[i]) for i in numeric)]
    candidates = []
    for record in records:
        if filled and record.start >= filled[0].start:
            break
        cells = record.cells
        names_rows = len(cells) == width - 1 > 1 and _has_role(cells) and rows[-1].cells[-1]
        ends_early = len(cells) == width - 1 > 1 and not any(row.cells[-1] for row in rows)
        if ends_early or (len(cells) == width + 1 and not cells[-1].strip()):
            cells = [*cells, ""][:width]
        if len(cells) != width and not names_rows:
            continue
        is_title = width > 1 and not any(cell.strip() for cell in cells[1:])
        is_row = any(map(_is_fraction, cells)) and not _has_role(
            [cells[i] for i in numeric if i < len(cells)]
        )
        is_missing = width == 1 and names.fold(cells[0]) in ("na", "n/a", "null", "none", "#n/a")
        if not (is_title or is_row or is_missing):
            candidates.append(record._replace(cells=cells))
    in_words = any(_has_role(c.cells) or not any(map(_is_number, c.cells)) for c in candidates)
    if filled and not in_words and _numbers_classes(filled, numeric):
        return filled[0]
    if width == 1:
        candidates.reverse()  # a title looks the same, and stands higher
    return max(candidates, key=lambda r: (_has_role(r.cells), len({*r.cells} - {""})), default=None)


def _numbers_classes(rows: list[_Record], numeric: list[int]) -> bool:
    """Whether the first row of numbers names its columns, as pandas does with 0, 1, 2."""
    first, *rest = ([row.cells[i].strip() for i in numeric] for row in rows)
    if not rest or not all(map(str.isdigit, first)) or len(set(first)) < len(first):
        return False
    counts = first == [str(i) for i in range(len(first))]
    if counts and len(first) == len(rows[0].cells) > 1 and first not in rest:
        return True
    whole_below = any(cell.lstrip("-").isdigit() for row in rest for cell in row)
    return not whole_below and (counts or len(first) > 1)


def _decimal(cells: list[str], separator: str) -> str:
    commas = [cell for cell in cells if "," in cell and _is_number(cell)]
    points = [cell for cell in cells if "." in cell and _is_number(cell)]
    could_be_thousands = separator != ";" and all(map(_THOUSANDS.fullmatch, commas))
    return "," if len(commas) > len(points) and not could_be_thousands else "."


def _check_without_header(layout: Layout, records: list[_Record]) -> None:
    above = [record for record in records if record.start < layout.start]
    if above and len(above[-1].cells) not in (1, layout.width):
        record = above[-1]
        if layout.separator != " " or _has_role(record.cells):
            raise ValueError(
                f"line {record.start + 1} has {len(record.cells)} cells, and the rows under it "
                f"have {layout.width}. A header needs one name for each column."
            )
    rows = [",".join(record.cells) for record in records[len(above) :]]
    if layout.separator == "," and all(re.fullmatch(r"-?[0-9]+,[0-9]+", row) for row in rows):
        raise ValueError(
            f"line {layout.start + 1} holds {rows[0]!r}, which could be two numbers, or one with "
            "a decimal comma. Add a header."
        )


def _has_role(cells: list[str]) -> bool:
    return any(names.fold(cell) in names.ROLES for cell in cells)


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell.strip()) is not None


def _is_fraction(cell: str) -> bool:
    return _is_number(cell) and not cell.strip().isdigit() and not cell.strip().isalpha()
