"""The order repair: the fewest steps that part results which rounding has merged."""

import torch
from torch import Tensor

from order_calib.runtime import torch_private

_KEY_TYPES = {torch.float32: (torch.int32, 23), torch.float64: (torch.int64, 52)}
_VMAP_CAN_VIEW = torch.__version__ >= "2.13"


def bit_cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    batched = torch_private.in_func_transform() and not _VMAP_CAN_VIEW
    return torch.view_copy(t, dtype) if batched or torch.jit.is_tracing() else t.view(dtype)


def repair(heights: Tensor, distinct: Tensor) -> Tensor:
    """Makes `heights` fall along the last axis where `distinct` is true, and stay level elsewhere.

    The first entry of `distinct` must be true. Floats are numbered as rungs of a ladder that leaves
    out denormals, as in csrc/core/keys.h.
    """
    key_type, mantissa_bits = _KEY_TYPES[heights.dtype]
    denormals = 2**mantissa_bits - 1
    largest = torch.iinfo(key_type).max
    infinity = largest - 2 * denormals

    size = (bit_cast(heights.abs(), key_type) - denormals).clamp(0, infinity)
    keys = torch.where(heights < 0, -size, size)
    rungs = distinct.cumsum(-1, dtype=key_type) - 1
    keys = torch.where(distinct, keys + rungs, largest).cummin(-1).values - rungs

    repaired = bit_cast(keys.abs().clamp(max=infinity) + denormals, heights.dtype)
    return torch.where(keys == 0, 0.0, torch.where(keys < 0, -repaired, repaired))
