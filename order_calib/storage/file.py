"""A calibrator as the bytes of one safetensors file."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report
from order_calib.storage import version_1, version_2
from order_calib.storage.architecture import KINDS, describe, rebuild
from order_calib.storage.files import replacing

FORMAT = "order_calib"
VERSION = 3
# A safetensors file starts with the length of its header, in so many bytes, and pads it to them.
_LENGTH_BYTES = 8


def save(calibrator: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a result of `fit`, or a module of `oc.nn` other than `Integrand`, atomically."""
    data = to_bytes(calibrator)
    with replacing(path) as draft:
        draft.write_bytes(data)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote, onto the CPU and ready to serve. It runs no code from the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # The header alone, so that a large foreign file is refused unread.
        _check_format(path, _header(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}.") from None
    return from_bytes(Path(path).read_bytes(), path)


def is_calibrator(path: str | os.PathLike[str]) -> bool:
    """Whether `save` wrote this file."""
    try:
        return _header(path).get("format") == FORMAT
    except (safetensors.SafetensorError, OSError):
        return False


def to_bytes(module: torch.nn.Module) -> bytes:
    if type(module) not in KINDS:
        raise TypeError(
            "save takes a result of oc.fit or a calibration module of oc.nn, and then a path. It "
            f"was given a {type(module).__name__}."
        )
    architecture = describe(module)
    tensors = {name: t.cpu().contiguous().clone() for name, t in module.state_dict().items()}
    try:
        rebuild(architecture, tensors)
    except RuntimeError as error:
        raise ValueError(
            "This module was changed after it was built, so the file could not be loaded. Save its "
            f"state_dict instead. {_one_line(error)}"
        ) from None
    # A size may be a NumPy scalar, as `labels.max() + 1` is.
    text = json.dumps(architecture, default=lambda number: number.item())
    metadata = {"format": FORMAT, "version": str(VERSION), "architecture": text}
    if isinstance(module, Calibrator) and module.report is not None:
        metadata["report"] = module.report.to_json()
    data = safetensors.torch.save(tensors, metadata | {"checksum": _checksum(metadata, tensors)})
    # safetensors writes the metadata in a random order, and one calibrator should be one file.
    header, body = _split(data)
    ordered = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    ordered += b" " * (-len(ordered) % _LENGTH_BYTES)
    return len(ordered).to_bytes(_LENGTH_BYTES, "little") + ordered + body


def _split(data: bytes) -> tuple[dict[str, Any], bytes]:
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    return json.loads(data[_LENGTH_BYTES:end]), data[end:]


def from_bytes(data: bytes, name: object) -> Any:
    try:
        metadata = _split(data)[0]["__metadata__"]
        _check_format(name, metadata)
        tensors = safetensors.torch.load(data)
        architecture, checksum = (
            json.loads(metadata["architecture"]),
            metadata.pop("checksum", None),
        )
        if metadata["version"] == "1" and checksum is None:
            architecture = version_1.migrate(architecture)
            tensors |= version_1.added_tensors(architecture["module"])
        elif checksum != _checksum(metadata, tensors):
            raise ValueError("Its contents do not match its checksum.")
        elif metadata["version"] == "2":
            architecture = version_2.migrate(architecture)
        module = rebuild(architecture, tensors)
        if "report" in metadata:
            module.report = Report.from_json(metadata["report"])
    except _ForeignFileError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"{name} is damaged. {_one_line(error)}") from None
    return module.requires_grad_(False).eval()


class _ForeignFileError(ValueError):
    pass


def _header(path: str | os.PathLike[str]) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def _check_format(name: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise _ForeignFileError(
            f"{name} is a safetensors file, but not a calibrator that oc.save wrote."
        )
    if metadata.get("version") not in [str(n) for n in range(1, VERSION + 1)]:
        raise _ForeignFileError(
            f"{name} has format version {metadata.get('version')!r:.20}, and this release reads up "
            f"to version {VERSION}. A newer release wrote it: upgrade order_calib."
        )


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    names = sorted(tensors)
    layout = [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in names]
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in names:
        dense = tensors[name].flatten().clone(memory_format=torch.contiguous_format)
        digest.update(dense.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
