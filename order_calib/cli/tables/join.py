"""Pairs the rows of a table of scores with those of a table of labels."""

import itertools

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request, Split
from order_calib.cli.tables.roles import listed, option, question
from order_calib.cli.tables.table import Column, Table


def join(split: Split, labels: Table, request: Request) -> np.ndarray:
    """For each row of scores, the place of its row of labels."""
    left, right = _keys(split.table, labels, request) if split.table else ([], [])
    split.notes.append(f"Labels are joined on {listed(left)}." if left else "Labels are in order.")
    if not left:
        return _in_order(split, labels)
    wanted, offered = _cells(left), _cells(right)
    if wanted == offered:
        return np.arange(len(wanted))
    places = {key: row for row, key in enumerate(offered)}
    repeated = np.array([places[key] != row for row, key in enumerate(offered)])
    labels.refuse(right[0], repeated, "as a later row has. Each id can have one label.")
    rows = np.array([places.get(key, -1) for key in wanted])
    split.table.refuse(left[0], rows < 0, f"and {labels.path} has no such row. See --id-column.")
    return rows


def _in_order(split: Split, labels: Table) -> np.ndarray:
    """A label may be blank, and a lone header may look like a label."""
    count, found = len(split.scores), len(labels.filled)
    gap = split.table.gap if split.table else ""
    if len(labels.rows) == count and not gap:
        return labels.rows
    if found == count + 1 and len(labels.columns) == 1 and not (labels.has_header or gap):
        first, *rest = labels.columns[0].text()
        if first == "0" or not (first in rest or names.NUMBER.fullmatch(first)):
            split.notes.append(f"The first line of {labels.path} is a header.")
            return np.arange(1, found)
    if found != count or (gap and labels.gap and (split.table.filled != labels.filled).any()):
        raise ValueError(
            f"There are {count} rows of scores, and {labels.path} has {found} labels. Each row "
            f"needs one in the same place, or an id. {gap} {labels.gap}"
        )
    return np.arange(count)


def _keys(scores: Table, labels: Table, request: Request) -> tuple[list[Column], list[Column]]:
    """The columns of each table that tell which example a row is."""
    left, right = scores.roles["ids"], labels.roles["ids"]
    if request.columns.get("ids"):
        if len(left) != len(right):
            raise ValueError("--id-column must name a column of each table, as in file,name.")
        return left, right
    pairs = list(itertools.product(left + scores.free(), right + labels.free()))
    named = [pair for pair in pairs if all(names.kind(c.name) != "row numbers" for c in pair)]
    shared = [(a, b) for a, b in named if names.fold(a.name) == names.fold(b.name)]
    ids = [(a, b) for a, b in named if a in left and b in right]
    for keys in ([pair for pair in ids if pair in shared], shared, ids * (len(ids) == 1)):
        if len(set(_cells([b for _, b in keys]))) == len(labels.filled):
            return [a for a, _ in keys], [b for _, b in keys]
    for a, b in pairs:
        wanted, offered = list(a.text()), list(b.text())
        could_be_ids = (a in left and b in right) or set(wanted) <= set(offered)
        if could_be_ids and wanted != offered and any(wanted) and (a, b) not in shared:
            both = f"{option('ids', scores, a)} {option('ids', labels, b)} (if so)"
            text = f"does {a.name!r} hold the same ids as {b.name!r} of {labels.path}?"
            raise question(scores, text, [both, f"{option('not used', scores, a)} (for the order)"])
    return [a for a, _ in shared], [b for _, b in shared]


def _cells(columns: list[Column]) -> list[tuple[str, ...]]:
    return list(zip(*(column.text() for column in columns), strict=True))
