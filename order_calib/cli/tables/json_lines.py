"""Reads a table that has one JSON object on each line.

pyarrow's own reader would turn text that looks like a date into a time, and round a long id.
"""

import json
from pathlib import Path

import pyarrow as pa

from order_calib.cli.tables.table import Column, Table, as_json


def read(path: Path, lines: list[str]) -> Table:
    records = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records[number] = {**json.loads(line)}
            except (TypeError, ValueError):
                raise ValueError(f"line {number} is not one JSON object.") from None
    columns = []
    for name in {name: None for record in records.values() for name in record}:
        values = [record.get(name) for record in records.values()]
        try:
            columns.append(Column(name, pa.array(values)))
        except (OverflowError, pa.ArrowException):  # no one type holds them all
            columns.append(Column(name, as_json(values)))
    return Table(path, columns, list(records))
