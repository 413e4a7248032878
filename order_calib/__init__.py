"""Fast, exact, order-preserving calibration for PyTorch."""

from order_calib import nn, reference
from order_calib.backends import backend
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.integrate import integrate
from order_calib.ops.order_preserving import order_preserving
from order_calib.ops.sort import sort

__all__ = ["backend", "cumsum_unsort", "integrate", "nn", "order_preserving", "reference", "sort"]
