"""Calibrates a Hugging Face model: its logits with `attach`, or one `generate` call."""

import copy
import functools
import inspect
import math
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from order_calib import storage
from order_calib.data.huggingface import SPAN_FIELDS, paused, pausing, widened
from order_calib.maps.calibrator import Calibrator
from order_calib.runtime import checks, torch_private
from order_calib.storage.writing import AnyPath

# Servers that take every *.safetensors file of a model's folder for weights must pass it by.
FILE_NAME = "calibrator.oc"
# A calibrator ignores a row's level if `_SHIFT` moves no log-probability by more than `_UNMOVED`.
_SHIFT = 7.0
_UNMOVED = 1e-3
# The keywords of `from_pretrained` that say where a file is.
_HUB_KEYWORDS = "cache_dir force_download local_files_only proxies revision subfolder token"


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
        self._copies: dict[torch.device, Calibrator] = {}

    def on(self, device: torch.device) -> Calibrator:
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = copy.deepcopy(self.calibrator).to(device)
        return self._copies[device]

    def __call__(self, logits: Tensor) -> Tensor:
        calibrator = self.on(logits.device)
        scores = logits
        if calibrator.probabilities:
            wide = logits.to(checks.result_type(logits))
            scores = wide.sigmoid() if calibrator.lone_scores else wide.softmax(calibrator.dim)
        out = calibrator(scores)
        if calibrator.lone_scores:
            return out
        # A probability of 0 may gain mass, and a row of masks has no softmax.
        masked = logits <= calibrator.mask_level
        out = out.masked_fill(masked, -math.inf).log_softmax(calibrator.dim)
        return out.masked_fill(masked, -math.inf)


class _Processor(transformers.LogitsProcessor):
    def __init__(self, calibrator: Calibrator) -> None:
        self._served = _Served(calibrator)
        if calibrator.lone_scores:
            raise ValueError(
                "The calibrator must be fitted on next-token logits, and it takes one score a row "
                "or a label. Fit it on oc.batches(model, loader, next_token=True)."
            )
        self._served.calibrator.dim = -1

    def sees_level(self) -> bool:
        width = self._served.calibrator.num_classes
        row = torch.linspace(0, -10, width, dtype=torch.float64, device="cpu")
        return bool((self._served(row + _SHIFT) - self._served(row)).abs().max() > _UNMOVED)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._served(scores)


class LogitsProcessor(_Processor):
    """For `generate(logits_processor=[...])`. Returns calibrated log-probabilities.

    Tokens that earlier processors masked keep probability 0, and the rest share all the mass.
    """

    def __init__(self, calibrator: Calibrator) -> None:
        super().__init__(calibrator)
        if self.sees_level():
            raise ValueError(
                "This calibrator depends on the level of the logits, which beam search hides from "
                "processors. Use attach(model, calibrator), or fit with the default method."
            )


def attach(model: nn.Module, calibrator: Calibrator | AnyPath | None) -> Any:
    """Calibrates what `model` returns and generates, in place, and returns the model.

    Rows of classes become log-probabilities, and scores that stand alone stay logits. An entailment
    model keeps its entailment logit, and the other classes move around it. The model's `state_dict`
    and its `loss` are as before. `save_pretrained` also writes the calibrator, which `load` reads.

    Args:
        model: A model of `transformers`, or a PEFT model, which shares its base's calibrator.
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
    if served:
        problem = getattr(model.config, "problem_type", None)
        if problem == "multi_label_classification" and not served.calibrator.lone_scores:
            raise ValueError(
                "The model is multi-label, and the calibrator takes one class a row. Fit it with "
                "multilabel=True."
            )
        # The copy for the model's device is made now, since a compiled call could not make it.
        served.on(model.device)  # type: ignore[arg-type]
    outer = torch_private.uncompiled(model)
    base = _base(outer)
    for module in (outer, base):
        module.__class__ = _attached_class(_plain_class(module))
        if own := vars(module).get("forward"):  # as accelerate sets, to move inputs and weights
            module.forward = functools.wraps(own)(functools.partial(_call, module, own))
    base._order_calib = served  # a PEFT model reads the attributes of its base
    return model


def load(model_class: Any, name: AnyPath, **keywords: Any) -> Any:
    """`model_class.from_pretrained(name, **keywords)`, with the calibrator that was saved there."""
    if Path(name).is_dir() and not Path(name, keywords.get("subfolder", ""), FILE_NAME).exists():
        raise FileNotFoundError(
            f"{name} has no {FILE_NAME}. Attach the calibrator to the model that you save, after "
            "any PEFT wrapper."
        )
    place = {key: keywords[key] for key in _HUB_KEYWORDS.split() if key in keywords}
    path = transformers.utils.cached_file(name, FILE_NAME, **place)
    loaded = model_class.from_pretrained(name, **keywords)
    attach(loaded[0] if keywords.get("output_loading_info") else loaded, path)
    return loaded


@functools.cache
def _attached_class(kind: Any) -> type:
    """A subclass that calibrates. Methods set on the model itself would make a reference cycle."""
    members = {
        "_order_calib_class": kind,
        "__module__": kind.__module__,  # transformers looks a model up by its module and name
        "__call__": _calibrating(kind.__call__),  # since a wrapper may replace forward
        "forward": _calibrating(kind.forward),
        "save_pretrained": _save_pretrained,
        "__reduce__": lambda model: (_empty_model, (kind,), model.__getstate__()),
    }
    if hasattr(kind, "generate"):
        members["generate"] = _generate
    return type(kind.__name__, (kind,), members)


def _base(model: Any) -> Any:
    """The model inside a PEFT model. Any other is its own base."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _plain_class(model: Any) -> Any:
    return getattr(type(model), "_order_calib_class", type(model))


def _empty_model(kind: type) -> Any:
    """Pickles of attached models name this function, `_calibrate` or `_save_pretrained`."""
    return object.__new__(_attached_class(kind))


def _active(model: Any) -> _Served | None:
    """The model's calibrator, unless this thread has paused it."""
    served = getattr(model, "_order_calib", None)
    return None if served in paused() else served


def _calibrating(method: Any) -> Any:
    @functools.wraps(method)  # transformers reads the signature of forward
    def call(model: Any, /, *args: Any, **keywords: Any) -> Any:
        return _call(model, functools.partial(method, model), *args, **keywords)

    return call


def _call(model: Any, run: Any, /, *args: Any, **keywords: Any) -> Any:
    with pausing(_active(model)):  # so that only the outermost call calibrates
        output = run(*args, **keywords)
    return _calibrate(model, args, output)


def _calibrate(model: Any, inputs: Any, output: Any) -> Any:
    """It has the arguments of a forward hook, which it is in an earlier release's pickles."""
    if (served := _active(model)) is None:
        return output
    if isinstance(output, tuple):
        # The logits follow any losses, which have no axes.
        parts = list(output)
        first = next(i for i, part in enumerate(parts) if getattr(part, "ndim", 0))
        is_span = hasattr(model, "qa_outputs")
        for i in (first, first + 1) if is_span else (first,):
            parts[i] = _serve(model, served, parts[i], is_span)
        return tuple(parts)
    fields = output if isinstance(output, MutableMapping) else {}
    names = [name for name in ("logits", *SPAN_FIELDS) if name in fields]
    if not names:
        raise TypeError(
            f"attach calibrates the field logits, and {type(model).__name__} returned a "
            f"{type(output).__name__} without it. Load the model with its head, or call the "
            "calibrator on the field that you need."
        )
    for name in names:
        output[name] = _serve(model, served, output[name], name in SPAN_FIELDS)
    return output


def _serve(model: Any, served: _Served, raw: Tensor, is_span: bool) -> Tensor:
    if is_span:
        return served(widened(raw, served.calibrator.num_classes))[..., : raw.shape[-1]]
    out = served(raw)
    for name, place in (model.config.label2id or {}).items():
        # A zero-shot pipeline compares this logit across rows, so it stays as it is.
        if str(name).lower().startswith("entail") and not served.calibrator.lone_scores:
            entailment = [int(place)]
            return out - out[..., entailment] + raw[..., entailment]
    return out


def _generate(model: Any, /, *args: Any, **keywords: Any) -> Any:
    generate = _plain_class(model).generate
    served = _active(model)
    # The processors may come by position, so every argument after the inputs is given its name.
    names = list(inspect.signature(_plain_class(_base(model)).generate).parameters)[2:]
    if "logits_processor" in names:
        keywords = dict(zip(names, args[1:], strict=False), **keywords)
        args = args[:1]
    given = keywords.get("logits_processor") or []
    if served and not any(isinstance(processor, _Processor) for processor in given):
        beams = (
            keywords.get("num_beams")
            or getattr(keywords.get("generation_config"), "num_beams", None)
            or model.generation_config.num_beams
            or 1
        )
        ours = _Processor(served.calibrator)
        if beams > 1 and ours.sees_level():
            return generate(model, *args, **keywords)  # forward calibrates, while it has the level
        keywords["logits_processor"] = transformers.LogitsProcessorList([*given, ours])
    with pausing(served):
        return generate(model, *args, **keywords)


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> Any:
    served = getattr(model, "_order_calib", None)
    if served and keywords.get("push_to_hub"):
        raise ValueError(
            "push_to_hub=True would upload the model without its calibrator. Call "
            "model.push_to_hub(), which uploads both."
        )
    result = _plain_class(model).save_pretrained(model, save_directory, *args, **keywords)
    if keywords.get("is_main_process", True):
        path = Path(save_directory) / FILE_NAME
        if served:
            storage.save(served.calibrator, path)
        elif storage.is_calibrator(path):  # it belongs to the model that was just replaced
            path.unlink()
    return result
