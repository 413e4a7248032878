"""Fast, exact, order-preserving calibration for PyTorch."""

__version__ = "0.4.0"

from order_calib.cli import interrupts  # noqa: F401  (before anything that imports torch)

# isort: split
from order_calib import metrics, nn, plots, reference, thresholds
from order_calib.data.batches import batches
from order_calib.fitting.fit import fit
from order_calib.maps.adapting import adapt
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.integrate import integrate
from order_calib.ops.order_preserving import order_preserving
from order_calib.ops.sort import sort
from order_calib.runtime import torchscript
from order_calib.runtime.backends import backend
from order_calib.storage import load, save
from order_calib.storage.export import export_onnx

torchscript.refuse_scripting(Calibrator, cumsum_unsort, integrate, order_preserving, sort)
torchscript.refuse_scripting(*(getattr(nn, name) for name in nn.__all__))

__all__ = [
    "Calibrator",
    "Report",
    "adapt",
    "backend",
    "batches",
    "cumsum_unsort",
    "export_onnx",
    "fit",
    "integrate",
    "load",
    "metrics",
    "nn",
    "order_preserving",
    "plots",
    "reference",
    "save",
    "sort",
    "thresholds",
]
