"""Files of arrays: .npz, .npy, .safetensors and .pt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from order_calib.cli import interrupts, names
from order_calib.cli.split import Request, Split
from order_calib.data.arrays import as_scores

NO_PICKLES = (
    "A pickle can run code, so it is refused. If you trust one, load it yourself and save it with "
    "numpy.savez('data.npz', logits=logits, labels=labels)."
)


def read_splits(path: Path, request: Request) -> dict[str, Split]:
    arrays = _read_arrays(path)
    classes = _as_array(arrays.pop("class_names", [])).astype(str).ravel().tolist()
    splits = {}
    for title, prefix in (("", ""), ("val", "val_"), ("test", "test_")):
        keys = [key for key in ("logits", "probs", "probabilities") if prefix + key in arrays]
        if not keys:
            continue
        key = prefix + keys[0]
        split = Split(path, as_scores(arrays.pop(key)), keys[0] != "logits", class_names=classes)
        split.read_as["scores"] = [key]
        # Both splits may share the array that --by names, and it may have another role too.
        for name in request.columns.get("segments", ()):
            for key in (name, prefix + name):
                if key in arrays:
                    split.arrays["segments"] = _as_array(arrays[key])
                    split.read_as["segments"] = [key]
        for role, name in names.ARRAYS.items():
            if prefix + name in arrays:
                split.arrays[name] = _as_array(arrays.pop(prefix + name))
                split.read_as[role] = [prefix + name]
        splits[title] = split
    if not splits:
        raise ValueError(f"{path} needs arrays named logits and labels, and it has {list(arrays)}.")
    for split in splits.values():
        split.read_as["not used"] = sorted(arrays.keys() - split.read_as.get("segments", ()))
    return splits


def read_labels(path: Path) -> np.ndarray:
    """The array named "labels", or else the only one."""
    arrays = _read_arrays(path)
    if "labels" in arrays:
        return _as_array(arrays["labels"])
    if len(arrays) != 1:
        raise ValueError(f"{path} needs an array named labels, and it has {list(arrays)}.")
    return _as_array(*arrays.values())


def _read_arrays(path: Path) -> dict[str, Any]:
    """A list of batches is joined, and an array that stands alone is named "logits"."""
    try:
        arrays = _named(_load(path))
        for name, value in arrays.items():
            if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
                arrays[name] = torch.cat([torch.atleast_1d(batch) for batch in value])
        return arrays
    except Exception as error:  # each library has its own kinds
        if interrupts.is_out_of_memory(error):
            raise
        reason = f"holds objects. {NO_PICKLES}" if "pickle" in repr(error).lower() else repr(error)
        raise ValueError(f"{path} is cut short, or has no usable arrays: {reason}") from None


def _load(path: Path) -> Any:
    match names.file_format(path):
        case ".safetensors":
            return safetensors.torch.load_file(path)
        case ".pt" | ".pth":
            return torch.load(path, map_location="cpu", weights_only=True)
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return content if isinstance(content, np.ndarray) else dict(content)


def _named(content: Any) -> dict[str, Any]:
    if isinstance(content, Mapping):
        return {str(name): value for name, value in content.items()}
    if isinstance(content, tuple | list):
        if isinstance(content[0], Mapping | tuple | list):
            batches = list(map(_named, content))
            return {name: [batch[name] for batch in batches] for name in batches[0]}
        # Labels are whole numbers, and a second batch of scores is not.
        if len(content) in (2, 3) and not (_as_array(content[1]) % 1).any():
            return dict(zip(("logits", "labels", "sample_weight"), content, strict=False))
    return {"logits": content}


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.atleast_1d(value)
    return (value.double() if value.is_floating_point() else value).detach().numpy()
