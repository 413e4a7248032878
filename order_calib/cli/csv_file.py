"""A table with one column of scores for each class, in order, and perhaps a column of labels."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

_LABEL_NAMES = ("label", "labels", "target", "y", "y_true", "class")
_WEIGHT_NAMES = ("sample_weight", "weight")
# Columns that are numbers, but surely not scores. pandas leaves its index unnamed.
_SKIPPED_NAMES = ("", "unnamed: 0", "id", "index")
# A column of this many whole numbers, among fractions, is no score.
_ROWS_TO_SUSPECT = 8


def read_csv(path: Path, label_column: str | None, ignored: Sequence[str]) -> dict[str, np.ndarray]:
    """Columns are chosen by name, or by number from 0."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            start = file.readline()
            file.seek(0)
            reader = csv.reader(file, delimiter=max(",;\t", key=start.count), skipinitialspace=True)
            lines = ((reader.line_num, cells) for cells in reader if any(c.strip() for c in cells))
            return _read_table(lines, label_column, ignored)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_table(
    lines: Iterator[tuple[int, list[str]]], label_column: str | None, ignored: Sequence[str]
) -> dict[str, np.ndarray]:
    first = next(lines, None)
    if first is None:
        raise ValueError("the file is empty.")
    names = [cell.strip() for cell in first[1]]
    # pandas names columns 0, 1, 2 and so on when it is given no names.
    counted = len(names) > 1 and names == [str(i) for i in range(len(names))]
    if all(map(_is_number, names)) and not counted:
        names, lines = [str(i) for i in range(len(names))], itertools.chain([first], lines)

    folded = [name.casefold() for name in names]
    special = {
        "labels": _named(folded, _LABEL_NAMES),
        "sample_weight": _named(folded, _WEIGHT_NAMES),
    }
    if label_column is not None:
        special["labels"] = [_find(folded, label_column)]
    skipped = {_find(folded, name) for name in ignored}
    for key, columns in special.items():
        special[key] = [i for i in columns if i not in skipped]
        if len(special[key]) > 1:
            raise ValueError(
                f"{key} could be in any of {[names[i] for i in special[key]]}. Use --label-column "
                "or --ignore-column."
            )
    extras = {key: columns[0] for key, columns in special.items() if columns}
    skipped |= {*extras.values(), *_named(folded, _SKIPPED_NAMES)}
    scores = _in_class_order([i for i in range(len(names)) if i not in skipped], names)

    wanted = [*scores, *extras.values()]
    rows = [_numbers(number, cells, names, wanted) for number, cells in lines]
    if not rows:
        raise ValueError("there are no rows under the header.")
    table = np.stack(rows)
    _refuse_counts(table[:, : len(scores)], [names[i] for i in scores])
    arrays = {key: table[:, len(scores) + i] for i, key in enumerate(extras)}
    return {"logits": table[:, : len(scores)], **arrays} if scores else arrays


def _in_class_order(columns: list[int], names: list[str]) -> list[int]:
    """Columns with one stem and a number go by the number: logit_10 may stand before logit_2."""
    parts = [match for i in columns if (match := re.fullmatch(r"(\D*)(\d{1,9})", names[i]))]
    if len(parts) < len(columns) or len({match[1] for match in parts}) != 1:
        return columns
    return [i for _, i in sorted(zip((int(match[2]) for match in parts), columns, strict=True))]


def _named(folded: list[str], choices: Sequence[str]) -> list[int]:
    return [i for i, name in enumerate(folded) if name in choices]


def _find(folded: list[str], column: str) -> int:
    if column.casefold() in folded:
        return folded.index(column.casefold())
    if column.lstrip("-").isdigit() and -len(folded) <= int(column) < len(folded):
        return int(column) % len(folded)
    raise ValueError(f"there is no column {column!r}. The first are {folded[:8]}.")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _numbers(line: int, cells: list[str], names: list[str], wanted: list[int]) -> np.ndarray:
    if len(cells) != len(names):
        raise ValueError(
            f"line {line} has {len(cells)} cells, and the first line has {len(names)}. The first "
            "line must be the header or a row, with no title above it."
        )
    try:
        return np.array([float(cells[i]) for i in wanted])
    except ValueError:
        i = next(i for i in wanted if not _is_number(cells[i]))
        raise ValueError(
            f"line {line} has {cells[i][:40]!r} in column {names[i][:40]!r}, which is not a "
            "number like -1.25. Only the first line may be a header, labels are class numbers "
            "from 0, and --ignore-column leaves a column out."
        ) from None


def _refuse_counts(scores: np.ndarray, names: list[str]) -> None:
    whole = (
        (scores == scores.round()).all(0)
        & (scores != scores[0]).any(0)
        & np.isfinite(scores).all(0)
    )
    if len(scores) >= _ROWS_TO_SUSPECT and whole.any() and not (scores == scores.round()).all():
        raise ValueError(
            f"column {names[whole.argmax()]!r} holds only whole numbers, so it is no score. Name "
            "it with --label-column or --ignore-column."
        )
