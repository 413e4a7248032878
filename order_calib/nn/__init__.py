"""Calibration modules, and the monotonic network that the diagonal one is built from."""

from order_calib.nn.diagonal import Diagonal, FrozenDiagonal, Temperature
from order_calib.nn.integrand import Integrand
from order_calib.nn.monotonic import Monotonic
from order_calib.nn.ranked import OrderInvariant, OrderPreserving

__all__ = [
    "Diagonal",
    "FrozenDiagonal",
    "Integrand",
    "Monotonic",
    "OrderInvariant",
    "OrderPreserving",
    "Temperature",
]
