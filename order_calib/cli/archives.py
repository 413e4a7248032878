"""Files of arrays: .npz, .npy, .safetensors and .pt."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
PICKLES = (".p", ".pkl", ".pickle", ".joblib")
# The name of an array that a file holds alone.
UNNAMED = "logits"
_IN_A_BATCH = (UNNAMED, "labels", "sample_weight")
_CONVERT = (
    "can run code when it is opened, so it is refused. If you trust it, load it yourself and save "
    "it with numpy.savez('data.npz', logits=logits, labels=labels)."
)


def read_arrays(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise ValueError(f"{path} is a pickle, which {_CONVERT}")
    try:
        content = _load(path, suffix)
    except PermissionError:
        raise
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
    try:
        return _joined(_named(content))
    except (KeyError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"{path} holds lists that cannot be joined as batches: {error} Join them with "
            "torch.cat, and save {'logits': logits, 'labels': labels}."
        ) from None


def _load(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True)
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return content if isinstance(content, np.ndarray) else dict(content)


def _named(content: Any) -> dict[str, Any]:
    """Names for what a file holds. A list of batches becomes a list under each name."""
    if isinstance(content, Mapping):
        return {str(name): value for name, value in content.items()}
    if not isinstance(content, tuple | list) or not content:
        return {UNNAMED: content}
    if all(isinstance(item, Mapping) or _is_batch(item) for item in content):
        batches = [_named(item) for item in content]
        return {name: [batch[name] for batch in batches] for name in batches[0]}
    if _is_batch(content) or (len(content) == 2 and not isinstance(content[1], Tensor)):
        return dict(zip(_IN_A_BATCH, content, strict=False))
    return {UNNAMED: content}


def _is_batch(item: Any) -> bool:
    """Whether it is scores and labels, perhaps with weights, and not two batches of one."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        return False
    if not _are_tensors(item):
        return False
    scores, labels = item[:2]
    whole = [not t.is_floating_point() or bool((t == t.round()).all()) for t in (scores, labels)]
    return bool(scores.ndim != labels.ndim or (whole[1] and not whole[0]))


def _joined(arrays: dict[str, Any]) -> dict[str, Any]:
    """Joins each list of tensors, whose entries are batches, or rows if each has one label."""
    joined = {}
    for name, value in arrays.items():
        if not _are_tensors(value):
            joined[name] = value
            continue
        labels: Any = arrays.get(name.rpartition("_")[0] + "_labels", arrays.get("labels"))
        if labels is None and value[0].ndim == 1 and value[0].is_floating_point():
            raise ValueError(f"each entry of {name} could be a row, or a batch of single scores.")
        count = sum(map(torch.numel, labels)) if _are_tensors(labels) else np.size(labels)
        are_rows = value[0].ndim == 1 and len(value[0]) > 1 and count == len(value)
        joined[name] = (
            torch.stack(value) if are_rows else torch.cat([torch.atleast_1d(t) for t in value])
        )
    return joined


def _are_tensors(value: Any) -> bool:
    is_list = isinstance(value, tuple | list) and len(value) > 0
    return is_list and all(isinstance(item, Tensor) for item in value)
