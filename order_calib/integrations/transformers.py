"""Calibrates a Hugging Face model: its logits with `attach`, or one `generate` call."""

import copy
import functools
import math
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from order_calib import storage
from order_calib.maps.calibrator import Calibrator

# Servers that take every *.safetensors file of a model's folder for weights must pass it by.
FILE_NAME = "calibrator.oc"
# A calibrator ignores a row's level if this shift moves no log-probability by more than this.
_SHIFT, _UNMOVED = 7.0, 1e-3


class _Served:
    """A calibrator from logits to log-probabilities, or to logits where each score stands alone.

    It is no module, so a model that holds it keeps its `state_dict` and cannot cast it.
    """

    def __init__(self, calibrator: Calibrator) -> None:
        if not isinstance(calibrator, Calibrator):
            raise TypeError(
                f"calibrator must be a result of oc.fit, and it is a {type(calibrator).__name__}."
            )
        self.calibrator = copy.deepcopy(calibrator).requires_grad_(False).cpu()
        self.lone_scores = calibrator.binary or calibrator.multilabel
        self._copies: dict[torch.device, Calibrator] = {}

    def on(self, device: torch.device) -> Calibrator:
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = copy.deepcopy(self.calibrator).to(device)
        return self._copies[device]

    def __call__(self, logits: Tensor) -> Tensor:
        calibrator, scores = self.on(logits.device), logits
        if calibrator.probabilities:
            wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
            scores = wide.sigmoid() if self.lone_scores else wide.softmax(calibrator.dim)
        out = calibrator(scores)
        if self.lone_scores:
            return out
        # A probability of 0 may gain mass, and a row of masks has no softmax.
        masked = logits <= calibrator.mask_level
        out = out.masked_fill(masked, -math.inf).log_softmax(calibrator.dim)
        return out.masked_fill(masked, -math.inf)


class LogitsProcessor(transformers.LogitsProcessor):
    """For `generate(logits_processor=[...])`. Returns calibrated log-probabilities.

    Tokens that earlier processors masked keep probability 0, and the rest share all the mass.
    """

    def __init__(self, calibrator: Calibrator) -> None:
        self._served = _Served(calibrator)
        if self._served.lone_scores:
            raise ValueError(
                "The calibrator must be fitted on next-token logits, and it takes one score a row "
                "or a label. Fit it on oc.batches(model, loader, next_token=True)."
            )
        self._served.calibrator.dim = -1
        row = torch.linspace(0, -10, calibrator.num_classes, dtype=torch.float64, device="cpu")
        if (self._served(row + _SHIFT) - self._served(row)).abs().max() > _UNMOVED:
            raise ValueError(
                "This calibrator depends on the level of the logits, which beam search hides from "
                "processors. Use attach(model, calibrator), or fit with the default method."
            )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._served(scores)


def attach(model: nn.Module, calibrator: Calibrator | str | os.PathLike[str] | None) -> Any:
    """Calibrates the `logits` that `model` returns, in place, and returns the model.

    Rows of classes become log-probabilities, and scores that stand alone stay logits. The model's
    `state_dict` and its `loss` are as before. `save_pretrained` also writes the calibrator.

    Args:
        model: A model of `transformers`.
        calibrator: A result of `oc.fit` on this model's own logits, a folder that `save_pretrained`
            wrote, or a file of `oc.save`. It replaces any earlier one, and None removes that.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"attach takes a model of transformers, and it was given a {type(model).__name__}."
        )
    if isinstance(calibrator, str | os.PathLike):
        path = Path(calibrator)
        calibrator = storage.load(path / FILE_NAME if path.is_dir() else path)
    served = None if calibrator is None else _Served(calibrator)
    problem = getattr(model.config, "problem_type", None)
    if served and problem == "multi_label_classification" and not served.lone_scores:
        raise ValueError(
            "The model is multi-label, and the calibrator takes one class a row. Fit it with "
            "multilabel=True."
        )
    if served:
        served.on(model.device)  # type: ignore[arg-type]
    if "_order_calib" not in vars(model):
        # Neither is a closure, so a copy or a pickle of the model brings its own.
        model.register_forward_hook(_calibrate)
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
    vars(model)["_order_calib"] = served
    return model


def _calibrate(model: Any, inputs: Any, output: Any) -> Any:
    if (served := model._order_calib) is None:
        return output
    if isinstance(output, MutableMapping) and "logits" in output:
        output["logits"] = served(output["logits"])
        return output
    if isinstance(output, tuple):
        place = int(output[0].ndim == 0)  # a loss comes first
        return (*output[:place], served(output[place]), *output[place + 1 :])
    raise TypeError(
        f"attach calibrates the field logits, and {type(model).__name__} returned a "
        f"{type(output).__name__} without it. Load the model with its head, or call the "
        "calibrator on the field that you need."
    )


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> Any:
    served = model._order_calib
    if served and keywords.get("push_to_hub"):
        raise ValueError(
            "push_to_hub=True would upload the model without its calibrator. Call "
            "model.push_to_hub(), which uploads both."
        )
    result = type(model).save_pretrained(model, save_directory, *args, **keywords)
    if keywords.get("is_main_process", True):
        path = Path(save_directory) / FILE_NAME
        if served:
            storage.save(served.calibrator, path)
        elif storage.is_calibrator(path):  # it belongs to the model that was just replaced
            path.unlink()
    return result
