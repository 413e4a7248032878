"""Reads and writes files of scores and labels. docs/command-line.md lists the formats."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from order_calib import labelled
from order_calib.cli import archives, names
from order_calib.cli import labels as class_numbers
from order_calib.cli.split import Request, Split

__all__ = ["WRITABLE", "Request", "Split", "read", "write"]

_TABLES = (".csv", ".tsv", ".txt", ".parquet")
WRITABLE = (".npy", ".npz", ".csv", ".tsv", ".parquet")
_SCORE_KEYS = {"logits": False, "probs": True, "probabilities": True}
_CARRIED = ("labels", "sample_weight", "groups", "ids")


def read(path: Path, request: Request | None = None) -> dict[str, Split]:
    """The file's splits: "" alone, or "val" and "test"."""
    request, columns = request or Request(), None
    # Tables are imported late, since pandas is slow to load and archives do not need it.
    if _is_table(path):
        from order_calib.cli.tables.read import read_scores

        split, columns = read_scores(path, request)
        splits = {"": split}
    else:
        splits = _read_archive(path, request)

    if request.labels is not None:
        if len(splits) > 1:
            raise ValueError(
                f"{path} has the splits {list(splits)}, and {request.labels} could belong to "
                "either. Leave it out, or put the labels in the archive, as val_labels and "
                "test_labels."
            )
        (split,) = splits.values()
        if _is_table(request.labels):
            from order_calib.cli.tables.read import add_labels

            add_labels(split, columns, request)
        else:
            _add_label_array(split, request.labels, request)
    if columns is not None:
        from order_calib.cli.tables.read import check_assumed

        check_assumed(splits[""], columns, request)
    first = next(iter(splits.values()))
    count = first.width(request.dim) if request.multilabel else first.count(request)
    if request.class_names and len(request.class_names) != count:
        raise ValueError(
            f"{path} has {count} classes, and their names would be "
            f"{names.listed(request.class_names)}. --class-names needs one for each."
        )
    for role, column in (("weights", request.weight_column), ("groups", request.group_column)):
        if column and not any(role in split.read_as for split in splits.values()):
            raise ValueError(f"There is no column {column!r} to take the {role} from.")
    return splits


def _is_table(path: Path) -> bool:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.suffix.lower() not in (*_TABLES, *archives.SUFFIXES, *archives.PICKLES):
        raise ValueError(f"{path} must end in one of {', '.join(archives.SUFFIXES + _TABLES)}.")
    return path.suffix.lower() in _TABLES


def _read_archive(path: Path, request: Request) -> dict[str, Split]:
    if request.score_columns:
        raise ValueError(f"--score-columns is for tables, and {path} holds arrays.")
    arrays, splits = archives.read_arrays(path), {}
    for title in ("", "val", "test"):
        prefix = f"{title}_" if title else ""
        key = next((key for key in _SCORE_KEYS if prefix + key in arrays), None)
        if key is None:
            continue
        split = splits[title] = Split(path, labelled.as_scores(arrays[prefix + key]))
        split.probabilities, split.read_as["scores"] = _SCORE_KEYS[key], [prefix + key]
        own = {name: arrays[prefix + name] for name in _CARRIED if prefix + name in arrays}
        if request.labels is not None:
            own.pop("labels", None)
        for name, role in zip(_CARRIED, ("labels", "weights", "groups", "ids"), strict=True):
            if name in own:
                split.read_as[role] = [prefix + name]
        split.carried = {name: _as_array(value) for name, value in own.items()}
        _name_classes(split, arrays.get("class_names"), request)
        if request.scored:
            _take(split, split.carried, path, request)
    if not splits:
        raise ValueError(
            f"{path} needs arrays named logits (or probs) and labels, and it holds {list(arrays)}."
        )
    used = {name for split in splits.values() for each in split.read_as.values() for name in each}
    if unused := [name for name in arrays if name not in used and name != "class_names"]:
        for split in splits.values():
            split.read_as["not used"] = unused
    return splits


def _name_classes(split: Split, stored: Any, request: Request) -> None:
    own = None if stored is None else _as_array(stored).astype(str).reshape(-1).tolist()
    known = request.known_columns if split.width(request.dim) > 1 else None
    split.class_names = request.class_names or own or known
    if not (own and known) or request.class_names or names.numbers(own) or names.numbers(known):
        return
    if names.find(known, own) != list(range(len(known))):
        raise ValueError(
            f"{split.path} has the classes {names.listed(own)}, and the calibrator has "
            f"{names.listed(known)}. Put the scores and labels in the calibrator's order."
        )


def _add_label_array(split: Split, path: Path, request: Request) -> None:
    arrays = archives.read_arrays(path)
    if "labels" not in arrays and len(arrays) != 1:
        raise ValueError(
            f"{path} must hold one array, or one named labels: it holds {list(arrays)}."
        )
    split.carried["labels"] = _as_array(arrays.get("labels", next(iter(arrays.values()))))
    split.read_as["labels"] = [path.name]
    if split.table is not None and len(split.carried["labels"]) != len(split.scores):
        gaps = split.table.gaps()
        raise ValueError(
            f"{split.path} has {len(split.scores)} rows, and {path} has "
            f"{len(split.carried['labels'])} labels. Each row needs one."
            + (f" The table is empty at {split.table.place(gaps[0])}." if gaps else "")
        )
    if request.scored:
        _take(split, {"labels": split.carried["labels"]}, path, request)


def _take(split: Split, arrays: dict[str, np.ndarray], path: Path, request: Request) -> None:
    if "sample_weight" in arrays:
        split.weights = labelled.as_tensor("sample_weight", arrays["sample_weight"])
    if "groups" in arrays:
        numbers = np.unique(arrays["groups"], return_inverse=True)[1]
        split.groups = torch.from_numpy(numbers.reshape(arrays["groups"].shape))
    if "labels" not in arrays:
        return
    labels = arrays["labels"]
    classes, count = None if request.multilabel else split.class_names, split.count(request)
    if labels.dtype.kind in "US":
        words, split.labels_are_names = labels, True
        labels = class_numbers.from_names(words, classes, count)
        if np.isnan(labels).any():
            raise ValueError(
                f"{path} has the label {str(words[np.isnan(labels)][0])!r}, which is no class's "
                "name. List the names in the order of the scores, with --class-names."
            )
    elif labels.dtype.kind in "iuf":
        labels, notes = class_numbers.from_numbers(labels, classes, count, request.ignore_index)
        split.notes += notes
        if not request.multilabel and split.scores.shape == (labels.size, count) and labels.all():
            _refuse_counting_from_one(split, labels, path)
    split.labels = labelled.as_tensor("labels", labels)


def _refuse_counting_from_one(split: Split, labels: np.ndarray, path: Path) -> None:
    """Without the last class among them, only the scores can show that labels count from 1."""
    used = np.isin(labels, np.arange(split.scores.shape[1])).reshape(-1)
    if used.any():
        predictions = split.scores.argmax(1).numpy()[used]
        found = class_numbers.misplaced(predictions, labels.reshape(-1)[used].astype(int))
        if found and found[0] == found[1] + 1:
            raise ValueError(
                f"The labels in {path} seem to count from 1: none is 0, and rows with label "
                f"{found[0]} score highest in column {found[1]}. Subtract 1 from them."
            )


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.double() if value.is_floating_point() else value).detach().numpy()


def write(
    path: Path, name: str, scores: Tensor, split: Split, classes: Sequence[str] | None
) -> None:
    """Writes one of WRITABLE. A format with room for what came with the scores keeps that."""
    values, suffix = scores.detach().numpy(), path.suffix.lower()
    if suffix in _TABLES:
        from order_calib.cli.tables.write import write_table

        write_table(path, values, name == "probs", split, classes)
        return
    arrays = dict(split.carried)
    if split.table is not None:
        from order_calib.cli.tables.write import other_columns

        if gaps := split.table.gaps():
            raise ValueError(
                f"{split.path}: {split.table.place(gaps[0])} is empty, and an array has no room "
                "for an empty row. Remove it, or write a table."
            )
        arrays = other_columns(split) | arrays
    if suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
        return
    if classes is not None:
        arrays["class_names"] = np.array(classes)
    # numpy.savez would take a column named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in (arrays | {name: values}).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array.astype(str) if array.dtype == object else array)
