import torch
from torch import Tensor

from order_calib.reference.repair import bit_cast

# Odd, with well mixed bits: 2⁶⁴ over the golden ratio, as a signed number.
_HASH_FACTOR = -0x61C8864680B583EB


def equal_rows(x: Tensor) -> Tensor:
    """For each row along the last axis, the flat index of the first row that is equal to it.

    A matrix product may round equal rows differently, by their place in the batch. Where a
    monotonic network is flat, that last bit would be a decrease. So equal contexts all read the
    first one's results. Rows are sorted by a 64-bit hash, and if two unequal ones share that, the
    later one stands alone.
    """
    rows = x.reshape(-1, x.shape[-1]) + 0.0  # which clears the sign of zero
    own = torch.arange(rows.shape[0], device=rows.device)
    if torch.onnx.is_in_onnx_export():  # the exporter has no bit cast
        return own.view(x.shape[:-1])
    words = bit_cast(rows.flatten(), torch.int32).view(
        rows.shape[0], rows.shape[1] * x.itemsize // 4
    )
    hashes = (words * own.new_full(words.shape[1:], _HASH_FACTOR).cumprod(0)).sum(1)
    ordered, order = hashes.sort(stable=True)
    first = order.index_select(0, torch.searchsorted(ordered, hashes))
    is_equal = (words.index_select(0, first) == words).all(1)
    return torch.where(is_equal, first, own).view(x.shape[:-1])
