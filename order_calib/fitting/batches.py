"""Runs a model over a data loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Output = str | int | Callable[[Any], Tensor] | None


def batches(
    model: nn.Module, loader: Iterable[Any], *, output: Output = None, next_token: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs `model` over `loader`, and yields the `(logits, labels)` batches that `fit` takes.

    Each call is made in eval mode, without gradients, on the model's device. Every submodule gets
    its own mode back before the batch is yielded, so stopping early leaves the model as it was.

    Args:
        model: Returns the logits, or a mapping, a tuple or an object that holds them.
        loader: Yields `(*inputs, labels)`, or mappings of keyword inputs with a "labels" entry.
        output: The key, index or attribute of the logits, or a function that picks them. The
            default is the field `logits`, or else the first entry.
        next_token: For a causal language model, with classes last: pairs each position's logits
            with the next label. Labels then default to "input_ids", and positions that
            "attention_mask" hides get the label -100.
    """
    device = next(model.parameters(), torch.empty(0)).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    for item in loader:
        args, keywords, labels = _split(item, next_token)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and keywords:
            if next_token:
                raise ValueError(
                    "An encoder-decoder lines its logits up with the labels. Leave out next_token."
                )
            keywords["labels"] = labels  # without them, it would decode its source
        modes = [(module, module.training) for module in model.modules()]
        try:
            with torch.no_grad():
                out = model.eval()(*map(moved, args), **{k: moved(v) for k, v in keywords.items()})
        finally:
            for module, training in modes:
                module.training = training
        logits = _pick(out, output)
        if next_token:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
            if (mask := keywords.get("attention_mask")) is not None:
                labels = labels.masked_fill((mask[..., :-1] == 0) | (mask[..., 1:] == 0), -100)
        yield logits, labels
        del out, logits  # or two batches would be held during the next call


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


def _split(item: Any, next_token: bool) -> tuple[list[Any], dict[str, Any], Tensor]:
    if isinstance(item, Mapping):
        keywords = dict(item)
        labels = keywords.pop("labels", keywords.get("input_ids") if next_token else None)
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
