"""Files of arrays: .npz, .npy, .safetensors and .pt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from order_calib.cli.split import Request, Split
from order_calib.data.arrays import as_scores

SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
CONVERT = (
    "A pickle can run code, so it is refused. If you trust one, load it yourself and save it with "
    "numpy.savez('data.npz', logits=logits, labels=labels)."
)
_SCORE_KEYS = {"logits": False, "probs": True, "probabilities": True}
ROLES = {"labels": "labels", "weights": "sample_weight", "groups": "groups", "ids": "ids"}


def read_splits(path: Path, request: Request) -> dict[str, Split]:
    arrays, splits = read_arrays(path), {}
    classes = as_array(arrays.pop("class_names", [])).astype(str).ravel().tolist()
    for title, prefix in (("", ""), ("val", "val_"), ("test", "test_")):
        for key in [key for key in _SCORE_KEYS if prefix + key in arrays][:1]:
            scores = as_scores(arrays.pop(prefix + key))
            split = splits[title] = Split(path, scores, _SCORE_KEYS[key], class_names=classes)
            split.read_as["scores"] = [prefix + key]
            by = [p + name for name in request.columns.get("segments", ()) for p in (prefix, "")]
            for name in [name for name in by if name in arrays][:1]:
                split.arrays["by"], split.read_as["segments"] = as_array(arrays[name]), [name]
            for role, name in ROLES.items():
                if prefix + name in arrays:
                    split.arrays[name] = as_array(arrays.pop(prefix + name))
                    split.read_as[role] = [prefix + name]
    if not splits:
        raise ValueError(f"{path} needs arrays named logits and labels, and it has {list(arrays)}.")
    for split in splits.values():
        split.read_as["not used"] = sorted(arrays.keys() - split.read_as.get("segments", ()))
    return splits


def read_arrays(path: Path) -> dict[str, Any]:
    """A list of batches is joined, and an array that stands alone is named "logits"."""
    try:
        for name, value in (arrays := _named(_load(path))).items():
            if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
                arrays[name] = torch.cat([torch.atleast_1d(batch) for batch in value])
        return arrays
    except Exception as error:  # each library has its own kinds
        reason = f"holds objects. {CONVERT}" if "pickle" in repr(error).lower() else repr(error)
        raise ValueError(f"{path} is cut short, or has no usable arrays: {reason}") from None


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix.lower() in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True)
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return content if isinstance(content, np.ndarray) else dict(content)


def _named(content: Any) -> dict[str, Any]:
    if isinstance(content, Mapping):
        return {str(name): value for name, value in content.items()}
    if isinstance(content, tuple | list):
        if isinstance(content[0], Mapping | tuple | list):
            batches = [_named(item) for item in content]
            return {name: [batch[name] for batch in batches] for name in batches[0]}
        # Labels are whole numbers, and a second batch of scores is not.
        if len(content) in (2, 3) and not (as_array(content[1]) % 1).any():
            return dict(zip(("logits", "labels", "sample_weight"), content, strict=False))
    return {"logits": content}


def as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.atleast_1d(value)
    return (value.double() if value.is_floating_point() else value).detach().numpy()
