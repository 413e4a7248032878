"""Every op in plain PyTorch: the oracle for the kernels, and the fallback on any device."""

from order_calib.reference.quadrature import integrate
from order_calib.reference.rows import cumsum_unsort, order_preserving, sort

__all__ = ["cumsum_unsort", "integrate", "order_preserving", "sort"]
