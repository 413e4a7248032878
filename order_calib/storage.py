"""Saves a calibrator as one safetensors file. docs/storage.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from order_calib import nn
from order_calib.files import replacing
from order_calib.fitting.baselines import Affine, Unconstrained
from order_calib.fitting.blend import Blend, RankNetwork
from order_calib.fitting.calibrator import Calibrator
from order_calib.fitting.ensemble import Ensemble
from order_calib.fitting.report import Report

FORMAT = "order_calib"
VERSION = 1

_MAX_MODULES = 256

# Each kind of module, with the attributes that rebuild it when they are passed as keywords.
_KINDS: dict[type[torch.nn.Module], tuple[str, ...]] = {
    Calibrator: ("map", "num_classes", "dim", "binary", "probabilities"),
    Blend: ("num_classes", "dim", "head", "num_knots", "diagonal", "networks"),
    RankNetwork: ("num_slopes", "num_features", "width", "num_classes", "num_slots"),
    Ensemble: ("num_classes", "dim", "head", "members"),
    Affine: ("num_classes", "dim", "kind"),
    Unconstrained: ("num_classes", "dim", "hidden", "count"),
    nn.Temperature: ("dim",),
    nn.FrozenDiagonal: ("panels", "first_knot", "exponent", "dim"),
    nn.Diagonal: ("hidden", "dim", "bounds", "panels", "slope", "activation"),
    nn.OrderInvariant: ("num_classes", "hidden", "dim", "head"),
    nn.OrderPreserving: ("num_classes", "hidden", "dim", "head"),
}


def save(calibrator: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a result of `fit`, or a calibration module of `oc.nn`, atomically."""
    if type(calibrator) not in _KINDS:
        raise TypeError(
            "save takes a result of oc.fit or a calibration module of oc.nn, and then a path. It "
            f"was given a {type(calibrator).__name__}."
        )
    architecture = _describe(calibrator)
    tensors = {name: t.cpu().contiguous().clone() for name, t in calibrator.state_dict().items()}
    try:
        _rebuild(architecture, tensors)
    except RuntimeError as error:
        raise ValueError(
            "This module was changed after it was built, so the file could not be loaded. Save its "
            f"state_dict instead. {_one_line(error)}"
        ) from None
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "architecture": json.dumps(architecture, default=_number),
    }
    if isinstance(calibrator, Calibrator) and calibrator.report is not None:
        metadata["report"] = calibrator.report.to_json()
    with replacing(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, metadata))


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote, onto the CPU and ready to serve. It runs no code from the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Copies, so that the module does not depend on a mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}.") from None
    try:
        module = _rebuild(json.loads(metadata["architecture"]), tensors)
        if "report" in metadata:
            module.report = Report.from_json(metadata["report"])
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is damaged. {_one_line(error)}") from None
    return module.requires_grad_(False).eval()


def is_calibrator(path: str | os.PathLike[str]) -> bool:
    """Whether `save` wrote this file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (safetensors.SafetensorError, OSError):
        return False


def _check_format(path: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a calibrator that oc.save wrote.")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version')!r:.20}, and this release reads "
            f"version {VERSION}. A newer release wrote it: upgrade order_calib."
        )


def _number(value: Any) -> Any:
    """A size may be a NumPy scalar, as `labels.max() + 1` is."""
    return value.item()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _describe(value: Any) -> Any:
    if isinstance(value, torch.nn.ModuleList):
        return [_describe(module) for module in value]
    if not isinstance(value, torch.nn.Module):
        return value
    if type(value) not in _KINDS:
        raise TypeError(f"The calibrator holds a {type(value).__name__}, which cannot be saved.")
    fields = {name: _describe(getattr(value, name)) for name in _KINDS[type(value)]}
    return {"module": type(value).__name__, **fields}


def _rebuild(architecture: Any, tensors: dict[str, torch.Tensor]) -> Any:
    kinds = {kind.__name__: kind for kind in _KINDS}
    budget = iter(range(_MAX_MODULES))

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        if next(budget, None) is None:
            raise ValueError(f"It asks for more than {_MAX_MODULES} modules.")
        kind = kinds[value["module"]]
        return kind(**{name: build(value[name]) for name in _KINDS[kind]})

    # On the meta device a module takes no memory, whatever sizes the file claims.
    with torch.device("meta"):
        module = build(architecture)
    module.load_state_dict(tensors, assign=True)
    return module
