"""Pairs the rows of a table of scores with those of a table of labels."""

import itertools

import numpy as np
import pandas as pd

from order_calib.cli import names
from order_calib.cli.split import Request
from order_calib.cli.tables.columns import Columns, select
from order_calib.cli.tables.table import Table


def join(
    scores: Table, own: Columns, labels: Table, theirs: Columns, request: Request
) -> tuple[np.ndarray, str]:
    """For each row of scores, the place of its row of labels, and a note on how it was found."""
    left, right = _keys(scores, own, labels, theirs, request)
    if not left:
        gaps = scores.gaps(), labels.gaps()
        if all(gaps) and gaps[0] != gaps[1]:
            raise ValueError(
                f"{scores.path} is empty at {scores.place(gaps[0][0])}, and {labels.path} at "
                "other rows, so they cannot be paired in order. Remove those, or give both ids."
            )
        return in_order(len(scores.frame), labels, scores), "Rows and labels are paired in order."

    wanted, offered = (
        pd.MultiIndex.from_arrays([table.text(i) for i in columns])
        for table, columns in ((scores, left), (labels, right))
    )
    note = f"Rows and labels are joined on {scores.listed(left)}."
    if wanted.equals(offered):
        return np.arange(len(wanted)), note
    labels.refuse(
        offered.duplicated(), right[0], "as an earlier row has. Each id can have one label."
    )
    rows = offered.get_indexer(wanted)
    scores.refuse(
        rows < 0,
        left[0],
        f"and {labels.path} has no such row under {labels.listed(right)}. If those are not the "
        "ids, name the right column with --id-column, or leave them out with --ignore-column.",
    )
    return rows, note


def in_order(count: int, labels: Table, scores: Table | None = None) -> np.ndarray:
    """The places of `count` labels, which may stand under a header that looks like one."""
    found = len(labels.frame)
    if found == count + 1 and len(labels.names) == 1 and not labels.has_header:
        first, *rest = labels.text(0)
        is_word = first not in rest and np.isnan(labels.numbers(0)[0])
        if (first == "0" or is_word) and not (scores and scores.gaps()):
            return np.arange(1, found)
    if found != count:
        empty = [
            f" {t.path} is empty at {t.place(t.gaps()[0])}."
            for t in (scores, labels)
            if t and t.gaps()
        ]
        raise ValueError(
            f"There are {count} rows of scores, and {labels.path} has {found} labels. Each row "
            f"needs one.{''.join(empty)}"
        )
    return np.arange(found)


def _keys(
    scores: Table, own: Columns, labels: Table, theirs: Columns, request: Request
) -> tuple[list[int], list[int]]:
    """The columns of each table that tell which example a row is."""
    if request.id_column:
        left, right = (select(table, request.id_column, False) for table in (scores, labels))
        if not left or len(left) != len(right):
            raise ValueError(
                f"--id-column must name a column of both {scores.path} and {labels.path}. Repeat "
                "it if their names differ."
            )
        return left, right
    left, right = _identifying(scores, own), _identifying(labels, theirs)
    shared = {}
    if scores.has_header and labels.has_header:
        places = {names.fold(labels.names[j]): j for j in right if not _counts(labels, j)}
        shared = {i: places[name] for i in left if (name := names.fold(scores.names[i])) in places}
    for keys in ({i: j for i, j in shared.items() if i in own.ids}, shared):
        if keys and _tell_apart(labels, list(keys.values())):
            return list(keys), list(keys.values())

    left, right = _likely_ids(scores, left, own), _likely_ids(labels, right, theirs)
    for i, j in itertools.product(left, right):
        if set(scores.text(i)) <= set(labels.text(j)) and _tell_apart(labels, [j]):
            renumbered = _is_renumbered(scores, i) or _is_renumbered(labels, j)
            if renumbered and not np.array_equal(scores.text(i), labels.text(j)):
                raise ValueError(
                    f"Column {scores.names[i]!r} of {scores.path} and {labels.names[j]!r} of "
                    f"{labels.path} may be ids, but one only counts its rows. Join on them with "
                    "--id-column, or pair the rows in order with --ignore-column."
                )
            return [i], [j]
    # Ids that do not match are an error, unless one table only counts its rows.
    if left and right and not (_is_renumbered(scores, left[0]) or _is_renumbered(labels, right[0])):
        return left[:1], right[:1]
    return list(shared), list(shared.values())


def _likely_ids(table: Table, columns: list[int], roles: Columns) -> list[int]:
    found = [i for i in columns if i in roles.ids or _tell_apart(table, [i])]
    return sorted(found, key=lambda i: (_counts(table, i), i not in roles.ids))


def _tell_apart(table: Table, columns: list[int]) -> bool:
    return len(set(zip(*map(table.text, columns), strict=True))) == len(table.frame)


def _is_renumbered(table: Table, column: int) -> bool:
    """Whether it is the numbering that any new data frame gets."""
    return _counts(table, column) and bool((np.diff(table.numbers(column), prepend=-1) == 1).all())


def _identifying(table: Table, columns: Columns) -> list[int]:
    other = (columns.taken() - set(columns.ids)) - set(columns.groups)
    return [i for i in range(len(table.names)) if i not in other and any(table.text(i))]


def _counts(table: Table, column: int) -> bool:
    return names.fold(table.names[column]) in names.COUNTERS
