"""Writes a calibrator as an ONNX model, for servers that have no torch."""

import contextlib
import copy
import json
import logging
import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from order_calib import __version__
from order_calib.maps.calibrator import Calibrator
from order_calib.storage.file import thresholds_as_json
from order_calib.storage.writing import AnyPath, replacing

_TOLERANCE = 1e-5
_LARGEST = torch.finfo(torch.float32).max
# The check takes as many rows as hold this many scores, within these bounds.
_CHECKED_SCORES = 2**21
_FEWEST_ROWS, _MOST_ROWS = 10, 1000
_WIDEST_SPREAD = 8
# Each of these is the first logit of one row. The last three are masks.
_EXTREMES = (1e9, _LARGEST, -1e9, -_LARGEST, -math.inf)


class _Probabilities(nn.Module):
    """`predict_proba`, in a form that avoids two faults of onnxruntime."""

    def __init__(self, calibrator: Calibrator) -> None:
        super().__init__()
        self.calibrator = copy.deepcopy(calibrator).to("cpu", torch.float32)
        self.calibrator.dim = -1

    def forward(self, scores: Tensor) -> Tensor:
        # Up to 1.30, its TopK kills the process if it has no rows. So an empty batch gets one.
        rows = scores.shape[0]
        filler = scores.new_zeros(torch.sym_max(1 - rows, 0), *scores.shape[1:])
        # The exporter may take a slice for needless, and leave it out.
        logits = self.calibrator(torch.cat([scores, filler]))[torch.arange(rows, device="cpu")]
        if self.calibrator.lone_scores:
            # Its Sigmoid is within 1e-7, which is not near enough for a small threshold.
            return 1 / (1 + logits.neg().exp())
        return logits.softmax(-1)


def export_onnx(calibrator: Calibrator, path: AnyPath) -> None:
    """Writes a model from `scores` to `probabilities`, once onnxruntime has shown that it agrees.

    Both are float32, of shape (batch, classes), or (batch,) for one score a row. The metadata holds
    `class_names` and `thresholds` as JSON, `input` ("logits" or "probabilities") and
    `order_calib_version`.
    """
    if not isinstance(calibrator, Calibrator):
        raise TypeError(f"export_onnx takes a result of fit, and got {type(calibrator).__name__}.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ImportError as error:
        raise ImportError(
            f"Export needs the extra onnx, and {error.name} is missing: "
            "pip install onnxscript onnxruntime"
        ) from None
    thresholds = thresholds_as_json(calibrator, _LARGEST)  # strict JSON has no infinity
    model = _Probabilities(calibrator).eval()
    scores = _sample(calibrator)
    with replacing(path) as draft, torch.no_grad(), _quietly():
        program = torch.onnx.export(
            model,
            (scores,),
            input_names=["scores"],
            output_names=["probabilities"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.model.metadata_props.update(
            class_names=json.dumps(calibrator.class_names),
            thresholds=thresholds,
            input="probabilities" if calibrator.probabilities else "logits",
            order_calib_version=__version__,
        )
        program.save(draft, external_data=False)
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        for batch in (scores, scores[:1]):
            (served,) = session.run(None, {"scores": batch.numpy()})
            expected = model.calibrator.predict_proba(batch)
            # A map that can change predictions may overflow on an extreme, and promises nothing.
            gap = (torch.from_numpy(served) - expected)[~expected.isnan()].abs().max()
            if not gap <= _TOLERANCE:
                raise ValueError(
                    f"The model must agree with the calibrator within {_TOLERANCE}, and it differs "
                    f"by {gap:.2g}, so {path} was not written. Serve it with torch.export."
                )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own code and about torchvision, and may print its progress."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        stack.enter_context(contextlib.redirect_stdout(None))
        warnings.simplefilter("ignore", FutureWarning)
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _sample(calibrator: Calibrator) -> Tensor:
    """Made-up rows, from unsure to very sure. Some have ties, masks or an extreme."""
    width = 1 if calibrator.binary else calibrator.num_classes
    rows = min(max(_CHECKED_SCORES // width, _FEWEST_ROWS), _MOST_ROWS)
    with torch.device("cpu"):
        noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
        x = (noise * torch.linspace(0, _WIDEST_SPREAD, rows)[:, None]).float()
        x[1::3].round_()
        x[2::3, 1::2] = -math.inf
        x[-len(_EXTREMES) :, 0] = torch.tensor(_EXTREMES)
    if calibrator.probabilities:
        x = x.sigmoid() if calibrator.lone_scores else x.softmax(1)
    return x[:, 0] if calibrator.binary else x
