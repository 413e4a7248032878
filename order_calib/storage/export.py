"""Writes a calibrator as an ONNX model, for servers that have no torch."""

import contextlib
import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from order_calib import __version__
from order_calib.maps.calibrator import Calibrator
from order_calib.storage import files

_TOLERANCE = 1e-5
# The check takes this many rows, or fewer where they would hold more than this many scores.
_CHECKED_ROWS, _CHECKED_SCORES = 1000, 2**21
_WIDEST_SPREAD = 8


class _Probabilities(nn.Module):
    def __init__(self, calibrator: Calibrator) -> None:
        super().__init__()
        self.calibrator = copy.deepcopy(calibrator).to("cpu", torch.float32)
        self.calibrator.dim = -1

    def forward(self, scores: Tensor) -> Tensor:
        return self.calibrator.predict_proba(scores)


def export_onnx(calibrator: Calibrator, path: str | os.PathLike[str]) -> None:
    """Writes a model from `scores` to `probabilities`, once onnxruntime has shown that it agrees.

    Both are float32, of shape (batch, classes), or (batch,) for one score a row. The metadata holds
    `class_names` as JSON, `input` ("logits" or "probabilities") and `order_calib_version`.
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
    model, scores = _Probabilities(calibrator).eval(), _sample(calibrator)
    with files.replacing(path) as draft, torch.no_grad(), _quietly():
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
            input="probabilities" if calibrator.probabilities else "logits",
            order_calib_version=__version__,
        )
        program.save(draft, external_data=False)
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        for rows in (scores[:1], scores):
            (served,) = session.run(None, {"scores": rows.numpy()})
            gap = float((torch.from_numpy(served) - model(rows)).abs().max())
            if not gap <= _TOLERANCE:
                raise ValueError(
                    f"The model must agree with the calibrator within {_TOLERANCE}, and it differs "
                    f"by {gap:.2g}, so {path} was not written. Serve it with torch.export."
                )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own code, and about torchvision."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _sample(calibrator: Calibrator) -> Tensor:
    """Made-up rows, from unsure to very sure."""
    width = 1 if calibrator.binary else calibrator.num_classes
    rows = max(2, min(_CHECKED_ROWS, _CHECKED_SCORES // width))
    noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(0), device="cpu")
    x = noise.float() * torch.arange(1, rows + 1, device="cpu")[:, None] * (_WIDEST_SPREAD / rows)
    if calibrator.probabilities:
        x = x.sigmoid() if calibrator.binary or calibrator.multilabel else x.softmax(1)
    return x[:, 0] if calibrator.binary else x
