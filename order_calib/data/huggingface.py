"""How the models, batches and predictions of Hugging Face's transformers are read.

`fit` and `batches` take these with no further import, so this file knows them by their attributes.
Everything that needs the library itself is in integrations/transformers.py.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The label of a position that has none.
IGNORED = -100
# The logits of a question-answering model, and the labels of its batches.
SPAN_FIELDS = ("start_logits", "end_logits")
_SPAN_LABELS = ("start_positions", "end_positions")
# Standard deviations by which one count of right answers must pass another.
_BEYOND_CHANCE = 4
# Log-probabilities have a log-sum-exp within this of 0. So many rows are read to see that.
_NORMALISED = 1e-3
_ROWS_READ = 1000
_thread = threading.local()


def attached_calibrators(model: nn.Module) -> list[Any]:
    return [vars(m)["_order_calib"] for m in model.modules() if "_order_calib" in vars(m)]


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


def span_labels(inputs: dict[str, Any]) -> Tensor | None:
    """Takes the answers' starts and ends out of a batch, if it has them."""
    if not inputs.keys() >= set(_SPAN_LABELS):
        return None
    return torch.stack([inputs.pop(name).flatten() for name in _SPAN_LABELS], 1)


def is_given_labels(model: Any, inputs: dict[str, Any], labels: Any, next_token: Any) -> bool:
    """Adds the labels to an encoder-decoder's inputs. Without them, it would decode its source."""
    if not (inputs and getattr(getattr(model, "config", None), "is_encoder_decoder", False)):
        return False
    if next_token:
        raise ValueError(
            "An encoder-decoder lines its logits up with the labels. Leave out next_token."
        )
    inputs["labels"] = labels
    return True


def predicts_next_token(model: Any) -> bool:
    """For a model whose labels are its inputs. Only one of transformers can tell."""
    if not hasattr(model, "can_generate"):
        raise ValueError(
            "The labels are the model's inputs. If it predicts each next token, pass "
            "next_token=True. If not, pass next_token=False."
        )
    return model.can_generate()


def lined_up(model: Any, out: Any, logits: Any, labels: Tensor) -> Any:
    """The logits as the model's own loss reads them."""
    config = getattr(model, "config", None)
    if hasattr(out, SPAN_FIELDS[0]) and labels.ndim == 2:
        spans = torch.stack([getattr(out, field) for field in SPAN_FIELDS], 1)
        return widened(spans, getattr(config, "max_position_embeddings", 0))
    if hasattr(config, "semantic_loss_ignore_index") and logits.shape[2:] != labels.shape[1:]:
        return functional.interpolate(logits, labels.shape[1:], mode="bilinear")
    return logits


def widened(logits: Tensor, width: int) -> Tensor:
    """With masks after the last position, so that one calibrator serves texts of any length."""
    return functional.pad(logits, (0, max(0, width - logits.shape[-1])), value=-math.inf)


def from_trainer(output: Any) -> tuple[Any, Any]:
    """The logits and the labels in what `Trainer.predict` returns."""
    logits = output.predictions
    labels = output.label_ids
    if isinstance(logits, tuple):
        logits = logits[0]
    way_out = "Fit on order_calib.batches(model, trainer.get_eval_dataloader())."
    if labels is None or isinstance(labels, tuple):
        raise ValueError(f"These predictions need one array of labels, and have none. {way_out}")
    if labels.shape != logits.shape[:-1]:
        return logits, labels
    totals = torch.as_tensor(logits[labels != IGNORED][:_ROWS_READ]).double().logsumexp(-1)
    if len(totals) and totals.abs().max() < _NORMALISED:
        raise ValueError(
            "These predictions are log-probabilities, as a model with a calibrator attached "
            f"returns, and a fit on those would undo it. {way_out}"
        )
    if labels.ndim == 2:
        top = logits.argmax(-1)
        own = (top == labels).sum()
        following = (top[:, :-1] == labels[:, 1:]).sum()
        if following - own > _BEYOND_CHANCE * math.sqrt(following + own):
            raise ValueError(f"These logits predict each next label, and not their own. {way_out}")
    return logits, labels
