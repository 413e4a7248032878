"""Files of scores and labels. docs/command-line.md lists the formats."""

import dataclasses
import pickle
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from order_calib import labelled
from order_calib.cli.csv_file import read_csv

_SCORE_KEYS = {"logits": False, "probs": True, "probabilities": True}
_CONVERT = (
    "can run code when it is opened, so it is refused. If you trust it, load it yourself and save "
    "it with numpy.savez('data.npz', logits=logits, labels=labels)."
)
WRITABLE = (".npy", ".npz", ".csv")


@dataclasses.dataclass
class Split:
    scores: Tensor
    labels: Tensor | None
    weights: Tensor | None
    probabilities: bool


def read(
    path: Path,
    labels: Path | None = None,
    label_column: str | None = None,
    ignored: Sequence[str] = (),
) -> dict[str, Split]:
    """The file's splits: "" alone, or "val" and "test"."""
    arrays = _arrays(path, label_column, ignored)
    if labels is not None:
        found = _arrays(labels, label_column, ())
        if "labels" not in found and len(found) > 1:
            raise ValueError(
                f"{labels} must hold one array, or one named labels: it holds {list(found)}."
            )
        arrays["labels"] = found.get("labels", next(iter(found.values()), None))

    splits = {}
    for split in ("", "val", "test"):
        prefix = f"{split}_" if split else ""
        key = next((key for key in _SCORE_KEYS if prefix + key in arrays), None)
        if key is not None:
            rest = (arrays.get(prefix + name) for name in ("labels", "sample_weight"))
            given, weights = (None if a is None else labelled.as_tensor("labels", a) for a in rest)
            splits[split] = Split(
                labelled.as_scores(arrays[prefix + key]), given, weights, _SCORE_KEYS[key]
            )
    if not splits:
        raise ValueError(
            f"{path} needs arrays named logits (or probs) and labels, and it holds {list(arrays)}."
        )
    return splits


def _arrays(path: Path, label_column: str | None, ignored: Sequence[str]) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return read_csv(path, label_column, ignored)
    if suffix in (".p", ".pkl", ".pickle", ".joblib"):
        raise ValueError(f"{path} is a pickle, which {_CONVERT}")
    if suffix not in (".npz", ".npy", ".safetensors", ".pt", ".pth"):
        raise ValueError(f"{path} must end in .npz, .npy, .safetensors, .pt or .csv.")
    try:
        content = _binary(path, suffix)
    except (pickle.UnpicklingError, ValueError) as error:
        if isinstance(error, ValueError) and "pickle" not in str(error):
            raise ValueError(f"{path} is damaged: {error}") from None
        raise ValueError(
            f"{path} is damaged, or holds pickled objects. A pickle {_CONVERT}"
        ) from None
    except (
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"{path} is cut short, or is not a {suffix} file: {error}") from None
    if isinstance(content, Mapping):
        return dict(content)
    if isinstance(content, tuple | list) and len(content) == 2:
        return dict(zip(("logits", "labels"), content, strict=True))
    return {"logits": content}


def _binary(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True)
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return content if isinstance(content, np.ndarray) else dict(content)


def write(path: Path, name: str, scores: Tensor, labels: Tensor | None) -> None:
    """Writes one of WRITABLE. A format with room for the labels keeps them."""
    values, suffix = scores.detach().numpy(), path.suffix.lower()
    arrays: dict[str, Any] = {name: values}
    if labels is not None:
        arrays["labels"] = (labels.double() if labels.is_floating_point() else labels).numpy()
    with path.open("wb") as file:
        if suffix == ".npy":
            np.save(file, values)
        elif suffix == ".npz":
            np.savez(file, **arrays)
        else:
            if values.ndim > 2:
                raise ValueError(
                    f"A CSV file holds two axes, and these are {values.shape}. Write .npz."
                )
            table = np.column_stack(list(arrays.values()))
            header = [f"class_{i}" for i in range(values[0].size)] + ["label"] * (
                labels is not None
            )
            digits = "%.17g" if values.dtype == np.float64 else "%.9g"
            np.savetxt(file, table, digits, ",", header=",".join(header), comments="")
