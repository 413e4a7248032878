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
    apart, splits = request.labels, {} if _is_table(path) else archives.read_splits(path, request)
    if apart and len(splits) > 1:
        raise ValueError(f"{path} has two splits, and {apart} could belong to either.")
    title, given = next(iter(splits), ""), None
    if apart and not _is_table(apart):
        arrays = archives.read_arrays(apart)
        if "labels" not in arrays and len(arrays) != 1:
            raise ValueError(f"{apart} needs an array named labels, and it has {list(arrays)}.")
        given = archives.as_array(arrays.get("labels", next(iter(arrays.values()))))
    if not splits or (apart and given is None):
        from order_calib.cli.tables import read  # archives do not need pyarrow

        splits[title] = read.read(path, request, splits.get(title), given)
    if apart and given is not None:
        splits[title].arrays["labels"], splits[title].read_as["labels"] = given, [apart.name]
    for split in splits.values():
        _name_classes(split, request)
        if request.scored and "labels" in split.arrays:
            with split.naming_rows():
                found = labels.as_classes(split, request)
            split.labels = torch.from_numpy(found)
            assumed = not request.columns.get("scores") if split.table else found.all()
            if assumed and found.ndim == 1 and found.shape == split.scores.shape[:-1]:
                labels.check_order(split, found)
        for role in request.columns.keys() - split.read_as.keys() - {"ids", "not used"}:
            raise ValueError(f"{path} has nothing that {names.OPTIONS[role][0]} names.")
    return splits


def _is_table(path: Path) -> bool:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if not (names.table_format(path) or path.suffix.lower() in archives.SUFFIXES):
        suffixes = ", ".join([*archives.SUFFIXES, ".csv", ".tsv", ".txt", ".parquet"])
        raise ValueError(f"{path} must end in one of {suffixes}. {archives.CONVERT}")
    return bool(names.table_format(path))


def _name_classes(split: Split, request: Request) -> None:
    """By the option, or else as the file and any calibrator agree."""
    width, own, known = split.width(request.dim), split.class_names, request.known_columns
    if request.known_width not in (0, width):
        takes = "one score a row" if request.known_width == 1 else f"{request.known_width} classes"
        raise ValueError(f"The calibrator takes {takes}, and {split.listed('scores')} has {width}.")
    count = width if request.multilabel else max(width, 2)
    if request.class_names and len(request.class_names) != count:
        raise ValueError(f"{split.path} has {count} classes. --class-names needs one for each.")
    known = known if len(known) == count else ()
    renamed = request.class_names or request.columns.get("scores")
    compared = own and known and not (renamed or names.numbers(own) or names.numbers(known))
    if own and compared and names.find(known, own) != list(range(count)):
        raise ValueError(
            f"{split.path} has the classes {names.listed(own)}, and the calibrator has "
            f"{names.listed(known)}. Put them in its order, for a table with --score-columns."
        )
    split.class_names = request.class_names or known or own or None


def write(path: Path, scores: np.ndarray, name: str, split: Split) -> None:
    """`name` is "logits" or "probs". A format with room for what came with them keeps that."""
    from order_calib.cli.tables import write

    with writing.replacing(path) as draft:
        if kind := names.table_format(path):
            write.write(draft, kind, scores, name == "probs", split)
        elif split.table and split.table.gap:
            raise ValueError(f"{split.table.gap} An array has no room for that, so write a table.")
        elif path.suffix == ".npy":
            np.save(draft, scores)
        else:
            arrays = (write.other_columns(split) if split.table else {}) | split.arrays
            arrays |= {"class_names": np.array(split.class_names)} if split.class_names else {}
            # numpy.savez would take a column named "file" for its own argument.
            with zipfile.ZipFile(draft, "w") as archive:
                for key, array in (arrays | {name: scores}).items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array.astype(str) if array.dtype == object else array)
