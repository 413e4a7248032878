"""A pickled calibrator holds the bytes of its file, so that it outlives any change to the code."""

import copyreg
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.maps.built import built
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report
from order_calib.storage import version_1
from order_calib.storage.architecture import BY_NAME, KINDS
from order_calib.storage.file import from_bytes, to_bytes


def restore(data: bytes, place: Tensor, trainable: list[str], training: bool) -> Calibrator:
    """Pickles name this function, so its module, its name and its arguments must stay."""
    calibrator = from_bytes(data, "A pickled calibrator").to(place.device).train(training)
    for name in trainable:
        calibrator.get_parameter(name).requires_grad_()
    return calibrator


def _reduce(calibrator: Calibrator) -> Any:
    tensors = [*calibrator.parameters(), *calibrator.buffers()]
    try:
        data = None if tensors[0].is_meta else to_bytes(calibrator)
    except (IndexError, TypeError, ValueError):
        data = None
    if data is None:  # no file can hold it: it has no values, or parts that are not ours
        return calibrator.__reduce_ex__(2)
    trainable = [name for name, p in calibrator.named_parameters() if p.requires_grad]
    # The device goes as a tensor, which the map_location of torch.load can move.
    return restore, (data, torch.zeros(1, device=tensors[0].device), trainable, calibrator.training)


class _Version1Module(nn.Module):
    """Stands in for a class of version 1 while it is unpickled, and then becomes today's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        name, kind = type(self).__name__, BY_NAME[type(self).__name__]
        added = version_1.added_keywords(name, state)
        keywords = {key: added[key] if key in added else getattr(self, key) for key in KINDS[kind]}
        trainable = {key: p.requires_grad for key, p in self.named_parameters()}
        module = built(
            lambda: kind(**keywords),
            self.state_dict(keep_vars=True) | version_1.added_tensors(name),
        )
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(trainable[key])
        if "report" in state:
            module.report = state["report"]
        module.train(self.training)
        self.__class__, self.__dict__ = kind, module.__dict__  # type: ignore[assignment]


class _Version1Report:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(Report(**state)))
        self.__class__ = Report  # type: ignore[assignment]


def register() -> None:
    copyreg.pickle(Calibrator, _reduce)
    # It runs no code from its data, so torch.load may call it under weights_only, as in Lightning.
    torch.serialization.add_safe_globals([restore])
    for path, names in version_1.CLASSES.items():
        sys.modules[path] = module = types.ModuleType(path)
        for name in names:
            setattr(
                module,
                name,
                type(name, (_Version1Report if name == "Report" else _Version1Module,), {}),
            )
