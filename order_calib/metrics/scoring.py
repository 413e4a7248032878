"""What each row claims, and what happened. Every metric and plot starts from here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.arrays import joined
from order_calib.data.description import Description
from order_calib.data.errors import InputError, prefixing
from order_calib.data.names import UNKNOWN
from order_calib.data.reader import Batch, Chunk
from order_calib.data.resemblance import SOFTMAX_ROUNDING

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
    prediction: Tensor
    label: Tensor
    confidence: Tensor  # the probability of the prediction. Multi-label rows hold their claims here

    def weighted(self) -> dict[str, Tensor]:
        """For each metric that is a mean over cells, each row's term of its sum."""
        cells = {"accuracy": self.prediction == self.label, "nll": self.nll, "brier": self.brier}
        return {name: (values * self.claims.weight).sum(1) for name, values in cells.items()}


def score(batch: Batch, chunk: Chunk) -> tuple[Scored, Claims]:
    """The scored rows, and the claims for each class that it is the label."""
    # Everything ends on the CPU, and MPS has no float64.
    scores = chunk.scores.cpu().double()
    labels = chunk.labels.cpu()
    weights = chunk.weights[:, None]
    if batch.multilabel:
        rows = _score_cells(scores, labels, weights, batch.probabilities)
        return rows, rows.claims
    labels = labels[:, None]
    prediction = scores.argmax(1, keepdim=True)
    if batch.probabilities:
        scores = scores.clamp(min=0)  # a mask
        totals = scores.sum(1, keepdim=True)
        is_short = (totals > 0) & (totals < 1 - SOFTMAX_ROUNDING)
        probabilities = torch.where(is_short, scores / totals, scores)
        nll = -probabilities.gather(1, labels).log()
    else:
        probabilities = scores.softmax(1)
        nll = -scores.log_softmax(1).gather(1, labels)
    is_label = labels == torch.arange(scores.shape[1], device="cpu")
    brier = (probabilities - is_label.double()).square().sum(1, keepdim=True)
    event = torch.ones_like(labels) if batch.binary else prediction
    claims = Claims(probabilities.gather(1, event), labels == event, weights)
    classes = Claims(probabilities, is_label, weights.expand_as(scores))
    return Scored(claims, nll, brier, prediction, labels, probabilities.amax(1)), classes


def _score_cells(scores: Tensor, labels: Tensor, weights: Tensor, probabilities: bool) -> Scored:
    """As two columns for each cell would be scored, in half the time."""
    positive = labels == 1
    if probabilities:
        claimed = scores
        nll = -scores.where(positive, 1 - scores).log()
    else:
        claimed = scores.sigmoid()
        nll = -functional.logsigmoid(scores.where(positive, -scores))
    claims = Claims(claimed, positive, weights * (labels != UNKNOWN))
    brier = 2 * (claimed - positive.double()).square()
    return Scored(claims, nll, brier, scores > (0.5 if probabilities else 0), labels, claimed)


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
