"""Runs a model over a data loader."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Output = str | int | Callable[[Any], Tensor] | None
# The logits of a question-answering model, and the labels of its batches.
SPAN_FIELDS, _SPAN_LABELS = ("start_logits", "end_logits"), ("start_positions", "end_positions")
_IGNORED = -100
# Standard deviations by which one count of right answers must pass another.
_BEYOND_CHANCE = 4
# Log-probabilities have a log-sum-exp within this of 0. So many rows are read to see that.
_NORMALISED, _ROWS_READ = 1e-3, 1000
_thread = threading.local()


def batches(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    output: Output = None,
    next_token: bool | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs `model` over `loader`, and yields the `(logits, labels)` batches that `fit` takes.

    Each call is made in eval mode, without gradients, on the model's device. Every submodule gets
    its own mode back before the batch is yielded, so stopping early leaves the model as it was.
    An attached calibrator is left out. A model of transformers is read as its own loss reads it.

    Args:
        model: Returns the logits, or a mapping, a tuple or an object that holds them.
        loader: Yields `(*inputs, labels)`, or mappings of keyword inputs with a "labels" entry.
        output: The key, index or attribute of the logits, or a function that picks them. The
            default is the field `logits`, or else the first entry.
        next_token: For a causal language model, with classes last: pairs each position's logits
            with the next label. Labels then default to "input_ids", and positions that
            "attention_mask" hides get the label -100. By default, where the labels are the inputs.
    """
    attached = [vars(m)["_order_calib"] for m in model.modules() if "_order_calib" in vars(m)]
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_parallel else model
    config = getattr(inner, "config", None)
    run = inner if attached else model  # replicas would run in threads that are not paused
    # Offloaded weights wait on the meta device.
    device = next((p for p in model.parameters() if not p.is_meta), torch.empty(0)).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    for item in loader:
        args, keywords, labels = _split(item, next_token)
        shift = next_token
        if getattr(config, "is_encoder_decoder", False) and keywords:
            if next_token:
                raise ValueError(
                    "An encoder-decoder lines its logits up with the labels. Leave out next_token."
                )
            keywords["labels"] = labels  # without them, it would decode its source
        elif shift is None and _are_inputs(labels, args[0] if args else keywords.get("input_ids")):
            if not hasattr(inner, "can_generate"):
                raise ValueError(
                    "The labels are the model's inputs. If it predicts each next token, pass "
                    "next_token=True. If not, pass next_token=False."
                )
            shift = inner.can_generate()
        modes = [(module, module.training) for module in model.modules()]
        try:
            with torch.no_grad(), pausing(*attached):
                out = run.eval()(*map(moved, args), **{k: moved(v) for k, v in keywords.items()})
        finally:
            for module, training in modes:
                module.training = training
        logits = _lined_up(out, labels, config) if output is None else _pick(out, output)
        if shift:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
            if (mask := keywords.get("attention_mask")) is not None:
                labels = labels.masked_fill((mask[..., :-1] == 0) | (mask[..., 1:] == 0), _IGNORED)
        yield logits, labels
        del out, logits  # or two batches would be held during the next call


def from_trainer(output: Any) -> tuple[Any, Any]:
    """The logits and the labels in what `Trainer.predict` of transformers returns."""
    logits, labels = output.predictions, output.label_ids
    logits = logits[0] if isinstance(logits, tuple) else logits
    way_out = "Fit on order_calib.batches(model, trainer.get_eval_dataloader())."
    if labels is None or isinstance(labels, tuple):
        raise ValueError(f"These predictions need one array of labels, and have none. {way_out}")
    if labels.shape == logits.shape[:-1] and (labels != _IGNORED).any():
        totals = torch.as_tensor(logits[labels != _IGNORED][:_ROWS_READ]).double().logsumexp(-1)
        if totals.abs().max() < _NORMALISED:
            raise ValueError(
                "These predictions are log-probabilities, as a model with a calibrator attached "
                f"returns, and a fit on those would undo it. {way_out}"
            )
    if labels.ndim == 2 and labels.shape == logits.shape[:-1]:
        top = logits.argmax(-1)
        own, following = (top == labels).sum(), (top[:, :-1] == labels[:, 1:]).sum()
        if following - own > _BEYOND_CHANCE * math.sqrt(following + own):
            raise ValueError(f"These logits predict each next label, and not their own. {way_out}")
    return logits, labels


def paused() -> tuple[Any, ...]:
    """The attached calibrators that this thread's calls leave out."""
    return getattr(_thread, "paused", ())


@contextlib.contextmanager
def pausing(*attached: Any) -> Iterator[None]:
    before = paused()
    _thread.paused = before + attached
    try:
        yield
    finally:
        _thread.paused = before


def widened(logits: Tensor, width: int) -> Tensor:
    """With masks after the last position, so that one calibrator serves texts of any length."""
    return functional.pad(logits, (0, max(0, width - logits.shape[-1])), value=-math.inf)


def _are_inputs(labels: Any, tokens: Any) -> bool:
    if not all(isinstance(t, Tensor) and t.ndim > 1 for t in (labels, tokens)):
        return False
    known = labels != _IGNORED
    is_alike = labels.shape == tokens.shape and not tokens.is_floating_point() and known.any()
    return bool(is_alike and (labels == tokens.to(labels.device))[known].all())


def _lined_up(out: Any, labels: Tensor, config: Any) -> Any:
    if hasattr(out, SPAN_FIELDS[0]) and labels.ndim == 2:
        spans = torch.stack([getattr(out, field) for field in SPAN_FIELDS], 1)
        return widened(spans, getattr(config, "max_position_embeddings", 0))
    logits = _pick(out, None)
    if hasattr(config, "semantic_loss_ignore_index") and logits.shape[2:] != labels.shape[1:]:
        return functional.interpolate(logits, labels.shape[1:], mode="bilinear")
    return logits


def _pick(out: Any, output: Output) -> Any:
    if callable(output):
        return output(out)
    if isinstance(out, Mapping):
        entries = {**dict(enumerate(out.values())), **out}
    else:
        entries = dict(enumerate(out)) if isinstance(out, tuple | list) else {}
    key = "logits" if output is None else output
    if isinstance(key, int) and isinstance(out, Mapping | tuple | list) and key not in entries:
        key += len(out) * (key < 0)
    if key in entries:
        return entries[key]
    if isinstance(key, str) and hasattr(out, key):
        return getattr(out, key)
    if output is None:
        return entries.get(0, out)
    held = list(out) if isinstance(out, Mapping) else list(entries)
    raise ValueError(
        f"output is {output!r}, and the model returned a {type(out).__name__} with the entries "
        f"{held}. Name one of them, or pass a function that picks the logits."
    )


def _split(item: Any, next_token: bool | None) -> tuple[list[Any], dict[str, Any], Tensor]:
    if isinstance(item, Mapping):
        keywords = dict(item)
        labels = keywords.pop("labels", keywords.get("input_ids") if next_token else None)
        if labels is None and all(name in keywords for name in _SPAN_LABELS):
            labels = torch.stack([keywords.pop(name).flatten() for name in _SPAN_LABELS], 1)
        if labels is not None:
            return [], keywords, labels
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return list(item[:-1]), {}, item[-1]
    elif isinstance(item, Tensor) and next_token:
        return [item], {}, item
    raise TypeError(
        'The loader must yield (inputs, labels) or mappings with a "labels" entry, and it gave a '
        f"{type(item).__name__} without labels."
    )
