"""What a fit keeps of each row: its depths under the top, at ranks that stand for the rest."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from order_calib.independence import Traits
from order_calib.labelled import UNKNOWN, Batch, Chunk
from order_calib.ops.sort import sort
from order_calib.reference.curve import LEAST_PROBABILITY, log_odds

# Rows up to this width are kept at every rank.
KEPT_RANKS = 128
# Rows up to this width are also kept as they are, whatever the method.
ALWAYS_WHOLE = 32
# The leading ranks that are always kept, with their classes.
EXACT_RANKS = 16
_LARGEST = torch.finfo(torch.float32).max
# A depth is rounded to float32, so a mask that lies on the level may seem this much above it.
_ROUNDING = 1e-6


def spread_ranks(num_classes: int, exact: int, more: int) -> Tensor:
    """The first `exact` ranks, then up to `more` at even steps in their logarithm."""
    if num_classes <= exact + more:
        return torch.arange(num_classes, device="cpu")
    centres = np.geomspace(exact, num_classes, 2 * more + 1)[1::2]
    # The first steps would be under one rank, so they are pushed apart.
    later = np.maximum(centres.astype(np.int64), exact + np.arange(more))
    return torch.from_numpy(np.unique(np.concatenate([np.arange(exact), later])))


def kept_ranks(num_classes: int, head: int | None) -> Tensor:
    exact = max(EXACT_RANKS, head or 0)
    return spread_ranks(num_classes, exact, KEPT_RANKS - EXACT_RANKS)


def multiplicities(ranks: Tensor, num_classes: int) -> Tensor:
    """How many classes each of `ranks` stands for: those that are nearest to it."""
    edges = functional.pad((ranks[:-1] + ranks[1:]) / 2, (1, 0), value=-0.5)
    return functional.pad(edges, (0, 1), value=num_classes - 0.5).diff().float()


def logits_of(batch: Batch, chunk: Chunk) -> Tensor:
    if not batch.probabilities:
        return chunk.scores
    if batch.multilabel:
        return log_odds(chunk.scores)
    return chunk.scores.clamp(min=LEAST_PROBABILITY).log()


@dataclasses.dataclass
class Summary:
    """Labelled rows, on the CPU. A multi-label row keeps all its scores and nothing by rank."""

    top: Tensor
    depths: Tensor  # at the kept ranks, and infinite for masks
    classes: Tensor  # at the leading ranks
    label_depths: Tensor
    labels: Tensor
    whole: Tensor  # the logits themselves, or no columns if the method does without
    weights: Tensor
    places: Tensor  # each row's process, batch, and number in that batch
    tickets: Tensor  # a random number: the rows with the lowest are a fair sample
    traits: Traits

    @classmethod
    def of(
        cls, batch: Batch, chunk: Chunk, ranks: Tensor, keep_whole: bool, **rest: Any
    ) -> "Summary":
        logits, labels = logits_of(batch, chunk), chunk.labels
        nothing = logits.new_empty(len(logits), 0, dtype=torch.float32)
        keep_whole |= batch.multilabel or batch.num_classes <= ALWAYS_WHOLE
        whole = logits.clamp(max=_LARGEST).float() if keep_whole else nothing
        fields = [logits.amax(1).double(), nothing, nothing, nothing, labels.to(torch.int8), whole]
        if not batch.multilabel:
            values, indices = sort(logits)
            depths = values[:, :1] - values.index_select(1, ranks.to(logits.device))
            label_depths = values[:, 0] - logits.gather(1, labels[:, None])[:, 0]
            fields[1:5] = (
                depths.float(),
                indices[:, :EXACT_RANKS].int(),
                label_depths.float(),
                labels,
            )
        # Copies, since a loader may write its next batch over this one.
        return cls._make([t.to("cpu", copy=True) for t in (*fields, chunk.weights)], **rest)

    @classmethod
    def _make(cls, tensors: Sequence[Any], **rest: Any) -> "Summary":
        return cls(*tensors, **rest)

    @classmethod
    def join(cls, parts: Sequence["Summary"]) -> "Summary":
        traits = Traits._make(map(torch.cat, zip(*(part.traits for part in parts), strict=True)))
        columns = zip(*(part._tensors() for part in parts), strict=True)
        return cls._make([torch.cat(column) for column in columns], traits=traits)

    def _tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __getitem__(self, rows: Tensor) -> "Summary":
        return self._make([t[rows] for t in self._tensors()], traits=self.traits.at(rows))

    def __len__(self) -> int:
        return len(self.top)

    def with_masks(self, level: float) -> "Summary":
        """Once the level is known, puts every mask infinitely far down."""
        reach = ((self.top - level) * (1 - _ROUNDING)).clamp(max=_LARGEST).float()
        return dataclasses.replace(
            self,
            depths=torch.where(self.depths >= reach[:, None], math.inf, self.depths),
            whole=torch.where(self.whole <= level, -math.inf, self.whole),
        )

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    def choices(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Depths, label depths and weights. Each known label of a multi-label row is a choice."""
        if not self.multilabel:
            return self.depths, self.label_depths, weights
        known = self.labels != UNKNOWN
        z, weights = self.whole[known], weights[:, None].expand_as(known)[known]
        against = torch.where(self.labels[known] == 1, -z, z)
        return functional.pad(z.abs()[:, None], (1, 0)), against.clamp(min=0), weights
