"""What a row claimed, and what happened: all that is needed to see rows err together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.arrays import dense_ranks
from order_calib.data.reader import Batch, Chunk

# Rows are compared with those of like confidence, in cells of this many times their count's root.
_CELL = 2
# Taking out one set of means disturbs the other, so both are taken out this often.
_PASSES = 4


class Traits(NamedTuple):
    """One entry a row, on the CPU."""

    confidence: Tensor  # the log-odds of the prediction. Equal rows have equal ones
    prediction: Tensor
    label: Tensor
    weight: Tensor
    group: Tensor

    @classmethod
    def of(cls, batch: Batch, chunk: Chunk) -> "Traits":
        logits = batch.logits(chunk)
        label = chunk.labels
        if batch.multilabel:
            # As one of several classes: the positive with the highest score, or a class for none.
            of_positives = logits.masked_fill(label != 1, -math.inf)
            label = functional.pad(of_positives, (1, 0), value=-math.inf).argmax(1)
            logits = functional.pad(logits, (1, 0))
        top, prediction = logits.max(1, keepdim=True)
        confidence = -(logits - top).scatter_(1, prediction, -math.inf).logsumexp(1)
        found = (t.to("cpu", copy=True) for t in (confidence, prediction[:, 0], label))
        return cls._make([*found, chunk.weights.clone(), batch.groups_of(chunk.numbers)])

    def ranked(self) -> "Traits":
        """As the methods below need them: confidences as ranks, and weights of at most 1."""
        weight = self.weight / self.weight.max()
        return self._replace(confidence=dense_ranks(self.confidence), weight=weight)

    def equal_rows(self) -> Tensor:
        """A number for each row, which equal rows share."""
        return dense_ranks(self.prediction * len(self.label) + self.confidence)

    def surprises(self, kinds: Tensor) -> Tensor:
        """Whether each row erred, less how often rows of its confidence and its kind do."""
        errors = (self.label != self.prediction).double()
        # A kind with few rows is a single cell, so its confidence is allowed for across kinds.
        for cells in (self._cells(kinds), self._cells(torch.zeros_like(kinds))) * _PASSES:
            errors -= (cells.bincount(errors * self.weight) / cells.bincount(self.weight))[cells]
        return errors

    def _cells(self, kinds: Tensor) -> Tensor:
        """Cuts each kind's rows by confidence. More rows make cells both larger and narrower."""
        count = len(kinds)
        keys = kinds * count + self.confidence
        keys, which, sizes = keys.unique(return_inverse=True, return_counts=True)
        kind = keys // count
        before = sizes.cumsum(0) - sizes
        places = (before - before[torch.searchsorted(kind, kind)]) // math.ceil(_CELL * count**0.5)
        return dense_ranks(kind * count + places)[which]
