"""Runs a model over a data loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.data import huggingface
from order_calib.data.huggingface import IGNORED

Output = str | int | Callable[[Any], Tensor] | None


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
    attached = huggingface.attached_calibrators(model)
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_parallel else model
    run = inner if attached else model  # replicas would run in threads that are not paused
    # Offloaded weights wait on the meta device.
    device = next((p for p in model.parameters() if not p.is_meta), torch.empty(0)).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    for item in loader:
        args, keywords, labels = _split(item, next_token)
        shift = next_token
        is_lined_up = huggingface.is_given_labels(inner, keywords, labels, next_token)
        tokens = args[0] if args else keywords.get("input_ids")
        if shift is None and not is_lined_up and _are_inputs(labels, tokens):
            shift = huggingface.predicts_next_token(inner)
        modes = [(module, module.training) for module in model.modules()]
        try:
            with torch.no_grad(), huggingface.pausing(*attached):
                out = run.eval()(*map(moved, args), **{k: moved(v) for k, v in keywords.items()})
        finally:
            for module, training in modes:
                module.training = training
        logits = _pick(out, output)
        if output is None:
            logits = huggingface.lined_up(inner, out, logits, labels)
        if shift:
            logits = logits[..., :-1, :]
            labels = labels[..., 1:]
            mask = keywords.get("attention_mask")
            if mask is not None:
                labels = labels.masked_fill(mask[..., :-1] * mask[..., 1:] == 0, IGNORED)
        yield logits, labels
        del out, logits  # or two batches would be held during the next call


def _are_inputs(labels: Any, tokens: Any) -> bool:
    if not (isinstance(labels, Tensor) and isinstance(tokens, Tensor)):
        return False
    if tokens.ndim < 2 or labels.shape != tokens.shape or tokens.is_floating_point():
        return False
    known = labels != IGNORED
    return bool(known.any() and (labels == tokens.to(labels.device))[known].all())


def _pick(out: Any, output: Output) -> Any:
    if callable(output):
        return output(out)
    by_name = dict(out) if isinstance(out, Mapping) else {}
    in_order = out if isinstance(out, tuple | list) else list(by_name.values())
    key = "logits" if output is None else output
    if key in by_name:
        return by_name[key]
    if hasattr(out, str(key)):
        return getattr(out, str(key))
    if output is None:
        return in_order[0] if in_order else out
    if isinstance(output, int) and -len(in_order) <= output < len(in_order):
        return in_order[output]
    raise ValueError(
        f"output is {output!r}, and the model returned a {type(out).__name__} with the entries "
        f"{list(by_name or range(len(in_order)))}. Name one of them, or pass a function that picks "
        "the logits."
    )


def _split(item: Any, next_token: bool | None) -> tuple[Any, dict[str, Any], Tensor]:
    """The model's arguments and keywords, and the labels."""
    if isinstance(item, Mapping):
        keywords = dict(item)
        labels = keywords.pop("labels", keywords.get("input_ids") if next_token else None)
        if labels is None:
            labels = huggingface.span_labels(keywords)
        if labels is not None:
            return [], keywords, labels
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return item[:-1], {}, item[-1]
    elif isinstance(item, Tensor) and next_token:
        return [item], {}, item
    raise TypeError(
        'The loader must yield (inputs, labels) or mappings with a "labels" entry, and it gave a '
        f"{type(item).__name__} without labels."
    )
