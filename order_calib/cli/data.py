"""Reads and writes files of scores and labels. docs/command-line.md lists the formats."""

import zipfile
from pathlib import Path

import numpy as np
import torch

from order_calib.cli import archives, labels, names
from order_calib.cli.split import Request, Split
from order_calib.storage import writing


def read(path: Path, request: Request | None = None) -> dict[str, Split]:
    """The file's splits: "" alone, or "val" and "test"."""
    request = request or Request()
    splits = {} if _is_table(path) else archives.read_splits(path, request)
    if request.labels and len(splits) > 1:
        raise ValueError(f"{path} has two splits, and {request.labels} could belong to either.")
    has_table_of_labels = request.labels and _is_table(request.labels)
    if has_table_of_labels or not splits:
        from order_calib.cli.tables import read  # archives do not need pyarrow

        title = next(iter(splits), "")
        splits[title] = read.read(path, request, splits.get(title))
    elif request.labels:
        (split,) = splits.values()
        split.arrays["labels"] = archives.read_labels(request.labels)
        split.read_as["labels"] = [request.labels.name]

    for split in splits.values():
        _name_classes(split, request)
        if request.scored and "labels" in split.arrays:
            _number_labels(split, request)
        if unmet := request.columns.keys() - split.read_as.keys() - {"ids", "not used"}:
            raise ValueError(f"{path} has nothing that {names.OPTIONS[unmet.pop()][0]} names.")
    return splits


def _is_table(path: Path) -> bool:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    known = names.ARCHIVES + names.TABLES
    if names.file_format(path) not in known:
        raise ValueError(f"{path} must end in one of {', '.join(known)}. {archives.NO_PICKLES}")
    return names.file_format(path) in names.TABLES


def _name_classes(split: Split, request: Request) -> None:
    """By the option, or else as the file and any calibrator agree."""
    width = split.width(request.dim)
    if request.known_width not in (0, width):
        takes = "one score a row" if request.known_width == 1 else f"{request.known_width} classes"
        raise ValueError(f"The calibrator takes {takes}, and {split.listed('scores')} has {width}.")
    count = width if request.multilabel else max(width, 2)
    if request.class_names and len(request.class_names) != count:
        raise ValueError(f"{split.path} has {count} classes. --class-names needs one for each.")
    own = split.class_names or ()
    known = request.known_columns if len(request.known_columns) == count else ()
    is_ordered_by_option = request.class_names or "scores" in request.columns
    is_ordered_by_number = names.numbers(own) or names.numbers(known)
    must_agree = own and known and not (is_ordered_by_option or is_ordered_by_number)
    if must_agree and names.find(known, own) != list(range(count)):
        raise ValueError(
            f"{split.path} has the classes {names.listed(own)}, and the calibrator has "
            f"{names.listed(known)}. Put them in its order, for a table with --score-columns."
        )
    split.class_names = request.class_names or known or own or None


def _number_labels(split: Split, request: Request) -> None:
    with split.explaining():
        numbers = labels.as_classes(split, request)
    split.labels = torch.from_numpy(numbers)
    # A table's columns may stand in any order. An archive's labels may count from 1 if none is 0.
    is_in_doubt = "scores" not in request.columns if split.table else numbers.all()
    if is_in_doubt and numbers.ndim == 1 and numbers.shape == split.scores.shape[:-1]:
        labels.check_order(split, numbers)


def write(path: Path, scores: np.ndarray, name: str, split: Split) -> None:
    """`name` is "logits" or "probs". A format with room for what came with them keeps that."""
    from order_calib.cli.tables import write

    kind = names.file_format(path)
    with writing.replacing(path) as draft:
        if kind in names.TABLES:
            write.write(draft, kind, scores, name == "probs", split)
        elif split.table and split.table.gap:
            raise ValueError(f"{split.table.gap} An array has no room for that, so write a table.")
        elif kind == ".npy":
            np.save(draft, scores)
        else:
            arrays = write.other_columns(split) if split.table else {}
            arrays |= split.arrays | {name: scores}
            if split.class_names:
                arrays["class_names"] = np.array(split.class_names)
            # numpy.savez would take a column named "file" for its own argument.
            with zipfile.ZipFile(draft, "w") as archive:
                for key, array in arrays.items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array.astype(str) if array.dtype == object else array)
