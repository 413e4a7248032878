"""Keeps digits: in long sums, and in small networks, whose slopes autocast would round."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import torch_private


def widest_type(x: Tensor) -> torch.dtype:
    """The type for a running sum. Apple's GPUs have no float64."""
    return torch.float32 if x.device.type == "mps" else torch.float64


def may_autocast(x: Tensor) -> bool:
    return (torch_private.any_autocast() or x.is_mps) and not x.is_meta


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off for the device of `x`."""
    if may_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()
