"""Pairs the rows of a table of scores with those of a table of labels."""

import itertools

import numpy as np

from order_calib.cli import names
from order_calib.cli.split import Request, Split
from order_calib.cli.tables.options import option, question
from order_calib.cli.tables.table import Column, Table, listed

# A column of the scores' table, and one of the labels' table that holds the same ids.
Pair = tuple[Column, Column]


def join(split: Split, labels: Table, request: Request) -> np.ndarray:
    """For each row of scores, the place of its row of labels."""
    keys = _keys(split.table, labels, request) if split.table else []
    if not keys:
        split.notes.append("Labels are in order.")
        return _in_order(split, labels)
    left, right = map(list, zip(*keys, strict=True))
    split.notes.append(f"Labels are joined on {listed(left)}.")
    wanted, offered = _ids(*left), _ids(*right)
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
    count = len(split.scores)
    found = len(labels.filled)
    gap = split.table.gap if split.table else ""
    if len(labels.rows) == count and not gap:
        return labels.rows
    if found == count + 1 and len(labels.columns) == 1 and not (labels.has_header or gap):
        first, *rest = labels.columns[0].text()
        could_be_a_label = first in rest or names.NUMBER.fullmatch(first)
        if first == "0" or not could_be_a_label:  # pandas writes 0 over a column with no name
            split.notes.append(f"The first line of {labels.path} is a header.")
            return np.arange(1, found)
    if found != count or (gap and labels.gap and (split.table.filled != labels.filled).any()):
        raise ValueError(
            f"There are {count} rows of scores, and {labels.path} has {found} labels. Each row "
            f"needs one in the same place, or an id. {gap} {labels.gap}"
        )
    return np.arange(count)


def _keys(scores: Table, labels: Table, request: Request) -> list[Pair]:
    """The columns that tell which example a row is."""
    left, right = scores.roles["ids"], labels.roles["ids"]
    if "ids" in request.columns:
        if len(left) != len(right):
            raise ValueError("--id-column must name a column of each table, as in file,name.")
        return list(zip(left, right, strict=True))
    pairs = list(itertools.product(left + scores.free(), right + labels.free()))
    named = [(a, b) for a, b in pairs if "row numbers" not in map(names.kind, (a.name, b.name))]
    shared = [(a, b) for a, b in named if names.fold(a.name) == names.fold(b.name)]
    ids = [(a, b) for a, b in named if a in left and b in right]
    # Of these, take the first that tells all the rows of labels apart.
    shared_ids = [pair for pair in ids if pair in shared]
    for keys in (shared_ids, shared, ids if len(ids) == 1 else []):
        if len(set(_ids(*(b for _, b in keys)))) == len(labels.filled):
            return keys
    for a, b in pairs:
        wanted, offered = list(a.text()), list(b.text())
        could_be_ids = (a in left and b in right) or set(wanted) <= set(offered)
        if could_be_ids and wanted != offered and any(wanted) and (a, b) not in shared:
            raise question(
                scores,
                f"does {a.name!r} hold the same ids as {b.name!r} of {labels.path}?",
                f"{option('ids', scores, a)} {option('ids', labels, b)} (if so)",
                f"{option('not used', scores, a)} (for the order)",
            )
    return shared


def _ids(*columns: Column) -> list[tuple[str, ...]]:
    return list(zip(*map(Column.text, columns), strict=True))
