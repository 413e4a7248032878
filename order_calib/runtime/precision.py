"""Keeps small networks in float32 under autocast, where slopes would lose most of their digits."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import torch_private


def may_autocast(x: Tensor) -> bool:
    return (torch_private.any_autocast() or x.is_mps) and not x.is_meta


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off for the device of `x`."""
    if may_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()
