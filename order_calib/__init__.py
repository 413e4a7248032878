"""Fast, exact, order-preserving calibration for PyTorch."""

from order_calib import interrupts  # noqa: F401  (before anything that imports torch)

# isort: split
from order_calib import metrics, nn, plots, reference, thresholds, torchscript
from order_calib.adapting import adapt
from order_calib.backends import backend
from order_calib.batches import batches
from order_calib.export import export_onnx
from order_calib.fitting.fit import fit
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.integrate import integrate
from order_calib.ops.order_preserving import order_preserving
from order_calib.ops.sort import sort
from order_calib.storage import load, save

__version__ = "0.1.0"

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
