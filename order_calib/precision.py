"""Keeps small networks in float32 under autocast, where slopes would lose most of their digits."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off for the device of `x`."""
    if torch._C._is_any_autocast_enabled() and not x.is_meta:
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()
