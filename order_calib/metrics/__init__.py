"""Measures of calibration. docs/metrics.md defines each."""

from order_calib.metrics.accumulator import Accumulator
from order_calib.metrics.comparing import compare
from order_calib.metrics.comparison import Comparison
from order_calib.metrics.functions import (
    accuracy,
    adaptive_ece,
    brier,
    classwise_ece,
    debiased_ece,
    ece,
    marginal_error,
    nll,
)
from order_calib.metrics.intervals import Estimate

__all__ = [
    "Accumulator",
    "Comparison",
    "Estimate",
    "accuracy",
    "adaptive_ece",
    "brier",
    "classwise_ece",
    "compare",
    "debiased_ece",
    "ece",
    "marginal_error",
    "nll",
]
