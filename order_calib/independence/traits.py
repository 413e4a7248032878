"""The few numbers of each row by which copies and runs are recognised."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.labelled import Batch, Chunk

# A row's first scores are added up into this many coordinates.
_COORDINATES, _SCORES_SEEN = 32, 1024
_TINY, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class Traits(NamedTuple):
    """One entry a row, on the CPU. A multi-label row's labels and predictions are hashed."""

    point: Tensor  # close for rows whose scores are close, whatever their level
    lead: Tensor  # how far the prediction is ahead
    margin: Tensor  # how far the label is ahead: negative if the row is wrong
    label: Tensor
    prediction: Tensor
    group: Tensor

    @classmethod
    def of(cls, batch: Batch, chunk: Chunk) -> "Traits":
        scores = chunk.scores
        if batch.probabilities:
            logs = scores.clamp(min=_TINY).log()
            scores = logs - (1 - scores).clamp(min=_TINY).log() if batch.multilabel else logs
        read = _of_labels if batch.multilabel else _of_classes
        seen, lead, margin, label, prediction = read(scores, chunk.labels)
        width = min(seen.shape[1], _COORDINATES)
        point = functional.pad(seen, (0, -seen.shape[1] % width)).unflatten(1, (-1, width)).sum(1)
        sizes = (t.clamp(-_LARGEST, _LARGEST).float().cpu() for t in (point, lead, margin))
        return cls._make([*sizes, label.cpu(), prediction.cpu(), batch.groups_of(chunk.numbers)])

    def at(self, rows: Tensor) -> "Traits":
        return Traits(*(t[rows] for t in self))


def _of_classes(scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    top, prediction = scores.max(1, keepdim=True)
    lead = top[:, 0] - scores.scatter(1, prediction, -math.inf).amax(1)
    behind = (scores.gather(1, labels[:, None]) - top)[:, 0]
    seen = (top - scores[:, :_SCORES_SEEN]).clamp(max=_LARGEST).log1p()
    margin = torch.where(prediction[:, 0] == labels, lead, behind)
    return seen, lead, margin, labels, prediction[:, 0]


def _of_labels(scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    codes = scrambled(torch.arange(1, scores.shape[1] + 1, device=scores.device))
    margin = torch.where(labels > 0, scores, -scores).amin(1)
    seen = scores[:, :_SCORES_SEEN].clamp(-_LARGEST, _LARGEST).asinh()
    hashes = ((cells * codes).sum(1) for cells in (labels > 0, scores > 0))
    return seen, scores.abs().amin(1), margin, *hashes


def scrambled(numbers: Tensor) -> Tensor:
    """A hash of each int64, with the constants of SplitMix64. Products wrap around."""
    numbers = _stirred(numbers * -0x61C8864680B583EB, 30) * -0x40A7B892E31B1A47
    numbers = _stirred(numbers, 27) * -0x6B2FB644ECCEEE15
    return _stirred(numbers, 31)


def _stirred(numbers: Tensor, shift: int) -> Tensor:
    return numbers ^ ((numbers >> shift) & (2 ** (64 - shift) - 1))
