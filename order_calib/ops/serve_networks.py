from typing import Any

from torch import Tensor

from order_calib.ops import rows
from order_calib.runtime import torch_private
from order_calib.runtime.dispatch import fresh, route_of


def serve_networks(x: Tensor, parts: list[Tensor], **fields: Any) -> Tensor | None:
    """Runs `maps.Ensemble` on the CPU with classes last and no gradient, if a kernel may run.

    `parts` are the log-slope and the centre, and then each member's parameters in turn.
    """
    weights = torch_private.flattened(parts)
    backend = route_of((x, weights))
    if isinstance(backend, str) or not backend.name.startswith("cpu"):
        return None
    out, width = fresh(x, weights.dtype), x.shape[-1]
    fields |= rows.views(x.shape, x.ndim - 1, {"x": x, "out": out})
    sizes = {"outer": x.numel() // width, "inner": 1, "width": width}
    backend.launch("serve_networks", x.device, weights=weights, **sizes, **fields)
    return out
