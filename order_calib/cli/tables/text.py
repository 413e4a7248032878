"""Reads and writes tables of text, whose cells stay as they were typed."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from order_calib.cli import names
from order_calib.cli.tables.layout import Layout, Lines, Row, find_layout, is_number, records
from order_calib.cli.tables.table import TEXT, Column, Columns, Table, matches, spelled

# Rows are Python objects only this many at a time.
_READ_ROWS = 512
_WRITTEN_ROWS = 2**14
# A spreadsheet runs a cell that starts like this. Apostrophes count, so that ours can be told.
_FORMULA = r"^['\s\v\pZ]*[-=+@]"


def lines_of(path: Path, encoding: str | None) -> Lines:
    """With their ends, and without blank ones after the last."""
    with pa.input_stream(path) as file:
        data = file.read()
    try:
        encoding = encoding or json.detect_encoding(data)
        lines = io.TextIOWrapper(io.BytesIO(data), encoding, newline="").readlines()
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{error}. Name the encoding, as in --encoding cp1252.") from None
    while lines and not lines[-1].strip(" \r\n"):
        lines.pop()
    if lines:
        lines[0] = lines[0].removeprefix("\ufeff")
    return lines


def read(path: Path, lines: Lines) -> Table:
    """Quotes enclose cells only if they do so throughout the file. Otherwise they are text."""
    try:
        return _table(path, lines, csv.QUOTE_MINIMAL)
    except ValueError:
        with contextlib.suppress(ValueError):
            return _table(path, lines, csv.QUOTE_NONE)
        raise


def _table(path: Path, lines: Lines, quoting: int) -> Table:
    layout = find_layout(lines, quoting)
    starts: list[int] = []
    rows = _rows(lines, layout, starts)
    batches = iter(lambda: list(itertools.islice(rows, _READ_ROWS)), [])
    kind = pa.large_list(TEXT)
    cells = pa.chunked_array((pa.array(batch, kind) for batch in batches), kind)
    header = _unguarded(pa.array(layout.header or map(str, range(layout.width)), TEXT))
    columns = [
        Column(name, _unguarded(pc.list_element(cells, i).combine_chunks()), layout.decimal)
        for i, name in enumerate(header.to_pylist())
    ]
    unquoted_separator = layout.dialect["delimiter"] if quoting == csv.QUOTE_NONE else ""
    return Table(path, columns, starts, bool(layout.header), unquoted_separator)


def _rows(lines: Lines, layout: Layout, starts: list[int]) -> Iterator[Row]:
    """Each row's cells. The line on which it starts is added to `starts`."""
    width = layout.width
    # A header that ends in a separator has one more cell than a row needs.
    needed = width - 1 if layout.header and not layout.header[-1].strip() else width

    def is_row(line: str) -> bool:
        cells = line.split(layout.dialect["delimiter"])
        return len(cells) == width > 1 and all(is_number(cells[i]) for i in layout.numeric)

    for start, end, cells in records(lines, layout.start, strict=True, **layout.dialect):
        if end > start + 1 and all(map(is_row, filter(str.strip, lines[start:end]))):
            raise ValueError(f"line {start + 1} opens a quotation that takes in whole rows.")
        if len(cells) != width:
            # An empty line is no row, unless an empty cell would look the same.
            if width > 1 and not lines[start].strip(" \r\n"):
                continue
            misplaced = cells if len(cells) < needed else cells[width:]
            if "".join(misplaced).strip():
                raise ValueError(
                    f"line {start + 1} has {len(cells)} cells, and the table has {width} columns. "
                    "Only rows may follow the header, and text that holds a separator needs quotes."
                )
            cells = (cells + [""] * width)[:width]
        starts.append(start + 1)
        yield cells


def write(path: Path, columns: Columns, source: Table, tabs: bool) -> None:
    # The cells that are kept have the table's decimal mark, so the new ones take it too.
    decimal = source.columns[0].decimal or "."
    separator = ";" if decimal == "," else ","
    if tabs:
        separator = "\t"
    quote = "" if separator == source.unquoted_separator else '"'
    needs_quotes = f"[{separator}\r\n{quote}]"

    def written(cells: pa.Array) -> pa.Array:
        text = spelled(cells)
        if pa.types.is_floating(cells.type):
            return text if decimal == "." else pc.replace_substring(text, ".", decimal)
        text = pc.if_else(_is_formula(text), pc.utf8_replace_slice(text, 0, 0, "'"), text)
        doubled = pc.replace_substring(text, '"', '""')
        quoted = pc.replace_substring_regex(doubled, "(?s)^.+$", r'"\0"')
        return pc.if_else(pc.match_substring_regex(text, needs_quotes), quoted, text)

    blocks = [[pa.array([column.name], TEXT) for column in columns]]
    for start in range(0, len(source.rows), _WRITTEN_ROWS):
        blocks.append([column.cells.slice(start, _WRITTEN_ROWS) for column in columns])
    with io.TextIOWrapper(pa.output_stream(path), "utf-8", newline="") as file:
        for block in blocks:
            lines = pc.binary_join_element_wise(*map(written, block), pa.scalar(separator, TEXT))
            file.writelines((line or '""') + "\n" for line in lines.to_pylist())


def _is_formula(cells: pa.Array) -> pa.Array:
    are_numbers = matches(pc.utf8_trim_whitespace(cells), names.NUMBER.pattern)
    return pc.and_not(pc.match_substring_regex(cells, _FORMULA), are_numbers)


def _unguarded(cells: pa.Array) -> pa.Array:
    """Without the apostrophe that keeps a spreadsheet from running a cell."""
    guarded = pc.starts_with(cells, "'")
    if not guarded.true_count:
        return cells
    rest = pc.utf8_replace_slice(cells, 0, 1, "")
    return pc.if_else(pc.and_(guarded, _is_formula(rest)), rest, cells)
