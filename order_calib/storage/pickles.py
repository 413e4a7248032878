"""A pickled calibrator holds the bytes of its file, so that it outlives any change to the code."""

import copyreg
from typing import Any

import torch
from torch import Tensor

from order_calib.maps.calibrator import Calibrator
from order_calib.storage.file import from_bytes, to_bytes


def restore(data: bytes, place: Tensor, trainable: list[str], training: bool) -> Calibrator:
    """Pickles name this function, so its module, its name and its arguments must stay."""
    calibrator = from_bytes(data, "A pickled calibrator").to(place.device).train(training)
    for name in trainable:
        calibrator.get_parameter(name).requires_grad_()
    return calibrator


def _reduce(calibrator: Calibrator) -> Any:
    try:
        data = to_bytes(calibrator)
    except (NotImplementedError, TypeError, ValueError):
        # No file can hold it: it is on the meta device, or has parts that are not ours.
        return calibrator.__reduce_ex__(2)
    # The device goes as a tensor, which the map_location of torch.load can move.
    tensors = [*calibrator.parameters(), *calibrator.buffers()]
    place = torch.zeros(1, device=tensors[0].device)
    trainable = [name for name, p in calibrator.named_parameters() if p.requires_grad]
    return restore, (data, place, trainable, calibrator.training)


def register() -> None:
    copyreg.pickle(Calibrator, _reduce)
    # It runs no code from its data, so torch.load may call it under weights_only, as in Lightning.
    torch.serialization.add_safe_globals([restore])
