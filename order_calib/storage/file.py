"""A calibrator as the bytes of one safetensors file."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from order_calib.data.arrays import as_tensor
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report
from order_calib.storage.architecture import KEYWORDS, describe, rebuild
from order_calib.storage.writing import AnyPath, replacing

FORMAT = "order_calib"
_VERSIONS = ("1", "2", "3", "4")
VERSION = _VERSIONS[-1]
# A safetensors file starts with the length of its header, in so many bytes, and pads it to them.
_LENGTH_BYTES = 8


def save(calibrator: torch.nn.Module, path: AnyPath) -> None:
    """Writes a result of `fit`, or a module of `oc.nn` other than `Integrand`, atomically."""
    data = to_bytes(calibrator)
    with replacing(path) as draft:
        draft.write_bytes(data)


def load(path: AnyPath) -> Any:
    """Reads what `save` wrote, onto the CPU and ready to serve. It runs no code from the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # The header alone, so that a large foreign file is refused unread.
        _check_format(path, _metadata(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}.") from None
    return from_bytes(Path(path).read_bytes(), path)


def is_calibrator(path: AnyPath) -> bool:
    """Whether `save` wrote this file."""
    try:
        return _metadata(path).get("format") == FORMAT
    except (safetensors.SafetensorError, OSError):
        return False


def to_bytes(module: torch.nn.Module) -> bytes:
    if type(module) not in KEYWORDS:
        raise TypeError(
            "save takes a result of oc.fit or a calibration module of oc.nn, and then a path. It "
            f"was given a {type(module).__name__}."
        )
    architecture = describe(module)
    tensors = {name: t.cpu().contiguous().clone() for name, t in module.state_dict().items()}
    try:
        _check_same_layers(module, rebuild(architecture, tensors))
    except RuntimeError as error:
        raise ValueError(
            "This module was changed after it was built, so a file cannot hold it. Save its "
            f"state_dict instead. {_one_line(error)}"
        ) from None
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        # A size may be a NumPy scalar, as `labels.max() + 1` is.
        "architecture": json.dumps(architecture, default=lambda number: number.item()),
    }
    if isinstance(module, Calibrator):
        metadata["thresholds"] = thresholds_as_json(module)
        if module.report is not None:
            metadata["report"] = module.report.to_json()
    metadata["checksum"] = _checksum(metadata, tensors)
    # safetensors writes the metadata in a random order, and one calibrator should be one file.
    header, body = _split(safetensors.torch.save(tensors, metadata))
    ordered = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    ordered += b" " * (-len(ordered) % _LENGTH_BYTES)
    return len(ordered).to_bytes(_LENGTH_BYTES, "little") + ordered + body


def from_bytes(data: bytes, source: object) -> Any:
    """`source` says in an error where the bytes came from."""
    metadata = _split(data)[0]["__metadata__"]
    _check_format(source, metadata)
    try:
        tensors = safetensors.torch.load(data)
        checksum = metadata.pop("checksum", None)
        needs_checksum = checksum or metadata["version"] != "1"
        if needs_checksum and checksum != _checksum(metadata, tensors):
            raise ValueError("Its contents do not match its checksum.")
        module = rebuild(json.loads(metadata["architecture"]), tensors)
        if "report" in metadata:
            module.report = Report.from_json(metadata["report"])
        for name, value in json.loads(metadata.get("thresholds", "{}")).items():
            module.thresholds[name] = as_tensor(name, value) if isinstance(value, list) else value
    except Exception as error:  # a constructor may raise any kind for keywords that are wrong
        raise ValueError(f"{source} is damaged. {_one_line(error)}") from None
    return module.requires_grad_(False).eval()


def thresholds_as_json(calibrator: Calibrator, largest: float = math.inf) -> str:
    """With none beyond `largest`. The user fills them, so they are checked here."""
    checked = {}
    for name, value in calibrator.thresholds.items():
        numbers = as_tensor(f"thresholds[{name!r}]", value).double()
        has_shape = numbers.shape in [(), (calibrator.num_classes,)]
        if not (isinstance(name, str) and has_shape) or numbers.isnan().any():
            raise ValueError(
                "thresholds must map a string to a float, or to one for each of the "
                f"{calibrator.num_classes} classes, with no NaN. It has {name!r}: {value!r:.200}."
            )
        checked[name] = numbers.clamp(-largest, largest).tolist()
    return json.dumps(checked)


def _check_same_layers(module: torch.nn.Module, loaded: torch.nn.Module) -> None:
    """A file holds no code, so it would lose a replaced layer or method."""
    kinds = {name: type(part) for name, part in loaded.named_modules()}
    for name, part in module.named_modules(remove_duplicate=False):
        has_own_methods = any(callable(getattr(type(part), key, None)) for key in vars(part))
        if kinds.pop(name, None) is not type(part) or has_own_methods:
            raise RuntimeError(f"Its part {name or type(part).__name__!r} is not as it was built.")
    if kinds:
        raise RuntimeError(f"It has lost its parts {list(kinds)}.")


def _split(data: bytes) -> tuple[dict[str, Any], bytes]:
    """The header of a safetensors file, and the bytes of its tensors."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    return json.loads(data[_LENGTH_BYTES:end]), data[end:]


def _metadata(path: AnyPath) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def _check_format(source: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{source} is a safetensors file, but not a calibrator that oc.save wrote."
        )
    version = metadata.get("version")
    if version not in _VERSIONS:
        raise ValueError(
            f"{source} has format version {version!r:.20}, and this release reads up to version "
            f"{VERSION}. A newer release wrote it: upgrade order_calib."
        )


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    by_name = sorted(tensors.items())
    layout = [[name, str(tensor.dtype), tensor.shape] for name, tensor in by_name]
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for _, tensor in by_name:
        dense = tensor.flatten().clone(memory_format=torch.contiguous_format)
        digest.update(dense.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
