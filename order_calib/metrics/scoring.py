"""What each row claims, and what happened. Every metric and plot starts from here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.data.arrays import joined
from order_calib.data.description import Description
from order_calib.data.errors import InputError, prefixing
from order_calib.data.names import UNKNOWN
from order_calib.data.reader import Batch, Chunk
from order_calib.data.resemblance import SOFTMAX_ROUNDING
from order_calib.nn.served import two_columns

# For several outputs: one answer for all, or one for each name.
Probabilities = bool | Mapping[str, bool | None] | None


class Claims(NamedTuple):
    """Probabilities of events, whether each came true, and their weights, all (rows, events)."""

    probability: Tensor
    happened: Tensor
    weight: Tensor

    def pooled(self) -> "Claims":
        """With all events as one."""
        return Claims(*(t.reshape(-1, 1) for t in self))


class Scored(NamedTuple):
    """Rows on the CPU, in float64. A row has one cell, or if multi-label, one for each label."""

    # That the prediction is right, or for a score that stands alone, that its label is 1.
    claims: Claims
    nll: Tensor
    brier: Tensor
    accuracy: Tensor
    confidence: Tensor  # the probability of the prediction
    prediction: Tensor
    label: Tensor

    def weighted(self) -> dict[str, Tensor]:
        """For each metric that is a mean over cells, each row's term of its sum."""
        names = "accuracy", "nll", "brier"
        return {name: (getattr(self, name) * self.claims.weight).sum(1) for name in names}


def score(batch: Batch, chunk: Chunk) -> tuple[Scored, Claims]:
    """The scored rows, and the claims for each class that it is the label."""
    # Everything ends on the CPU, and MPS has no float64.
    scores = chunk.scores.cpu().double()
    labels = chunk.labels.cpu()[:, None]
    weights = chunk.weights[:, None] * (labels != UNKNOWN).flatten(1)
    labels = labels.clamp(min=0)
    if batch.multilabel:  # each cell is a row of two classes, along axis 1
        scores = two_columns(scores, batch.probabilities).mT
    prediction = scores.max(1, keepdim=True).indices
    if batch.probabilities:
        scores = scores.clamp(min=0)  # a mask
        totals = scores.sum(1, keepdim=True)
        is_short = (totals > 0) & (totals < 1 - SOFTMAX_ROUNDING)
        probabilities = torch.where(is_short, scores / totals, scores)
        nll = -probabilities.gather(1, labels).log()
    else:
        probabilities = scores.softmax(1)
        nll = -scores.log_softmax(1).gather(1, labels)
    is_label = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, labels, True)
    brier = (probabilities - is_label.double()).square().sum(1, keepdim=True)
    event = torch.ones_like(labels) if batch.lone_scores else prediction
    claims = Claims(
        probabilities.gather(1, event).flatten(1), (labels == event).flatten(1), weights
    )
    fields = (
        nll,
        brier,
        prediction == labels,
        probabilities.gather(1, prediction),
        prediction,
        labels,
    )
    cells = (field.flatten(1) for field in fields)
    if batch.multilabel:
        return Scored(claims, *cells), claims
    return Scored(claims, *cells), Claims(probabilities, is_label, weights.expand_as(scores))


def score_all(batch: Batch) -> Scored:
    return joined([score(batch, chunk)[0] for chunk in batch.chunks()])


def read_outputs(
    outputs: Mapping[str, Any], probabilities: Probabilities, *rest: Any, **description: Any
) -> dict[str, Batch]:
    """A judged batch for each output. `rest` is the labels, weights and groups that they share."""
    if not isinstance(outputs, Mapping) or not outputs:
        raise TypeError(
            'outputs must name one set of scores or more, as in {"raw": a, "calibrated": b}, and '
            f"it is {'empty' if isinstance(outputs, Mapping) else type(outputs)}."
        )
    if not isinstance(probabilities, Mapping):
        probabilities = dict.fromkeys(outputs, probabilities)
    if unknown := probabilities.keys() - outputs:
        raise ValueError(f"probabilities names {unknown}, and the outputs are {list(outputs)}.")
    batches: dict[str, Batch] = {}
    for name, scores in outputs.items():
        own = Description(probabilities=probabilities.get(name), **description)
        try:
            with prefixing(f"{name}: " if len(outputs) > 1 else ""):
                batches[name] = Batch(own, scores, *rest)
                widths = [batch.scores.shape[-1] for batch in batches.values()]
                if widths[-1] != widths[0]:
                    raise InputError(f"Every output needs as many scores a row, and has {widths}.")
                batches[name].judged()
        except InputError as error:
            if error.option == "probabilities" and len(outputs) > 1:
                error.args = (f"{error} For one output, pass probabilities={{{name!r}: ...}}.",)
            raise
    return batches
