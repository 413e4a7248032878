"""What a fit keeps of each row: its depths under the top, at ranks that stand for the rest."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.independence.traits import Traits
from order_calib.data.names import UNKNOWN
from order_calib.data.reader import Batch, Chunk
from order_calib.fitting.options import Options
from order_calib.ops.sort import sort

# Rows up to this width are kept at every rank.
KEPT_RANKS = 128
# The leading ranks that are always kept, with their classes.
EXACT_RANKS = 16
_LARGEST = torch.finfo(torch.float32).max
# A depth is rounded to float32, so a mask that lies on the level may seem this much above it.
_DEPTH_ROUNDING = 1e-6


def spread_ranks(num_classes: int, exact: int, more: int) -> Tensor:
    """The first `exact` ranks, then up to `more` at even steps in their logarithm."""
    if num_classes <= exact + more:
        return torch.arange(num_classes, device="cpu")
    centres = np.geomspace(exact, num_classes, 2 * more + 1)[1::2]
    # The first steps would be under one rank, so they are pushed apart.
    later = np.maximum(centres.astype(np.int64), exact + np.arange(more))
    return torch.from_numpy(np.unique(np.concatenate([np.arange(exact), later])))


def kept_ranks(num_classes: int, head: int | None) -> Tensor:
    return spread_ranks(num_classes, max(EXACT_RANKS, head or 0), KEPT_RANKS - EXACT_RANKS)


def multiplicities(ranks: Tensor, num_classes: int) -> Tensor:
    """How many classes each of `ranks` stands for: those that are nearest to it."""
    edges = functional.pad((ranks[:-1] + ranks[1:]) / 2, (1, 0), value=-0.5)
    return functional.pad(edges, (0, 1), value=num_classes - 0.5).diff().float()


def place_name(rank: int, batch: int) -> str:
    """What goes before "Row 7". The first rank and the first batch go without saying."""
    return (f"Rank {rank}: " if rank else "") + (f"Batch {batch}: " if batch else "")


class Choices(NamedTuple):
    """What a temperature is fitted on: each row, or each known label of a multi-label row."""

    depths: Tensor  # infinite for a mask
    label_depths: Tensor
    weights: Tensor
    counts: Tensor  # how many classes each column of `depths` stands for

    def thinned(self, most_scores: int) -> "Choices":
        step = math.ceil(self.depths.numel() / most_scores)
        weights = self.weights[::step] * step
        return Choices(self.depths[::step], self.label_depths[::step], weights, self.counts)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Choices":
        return self._replace(depths=function(self.depths), label_depths=function(self.label_depths))

    def lead_at(self, share: float) -> float:
        """A quantile of how far the top leads, among the rows where it does, or else 0."""
        leads = self.depths[:, 1]
        leads = leads[(leads > 0) & leads.isfinite()]
        return float(leads.kthvalue(1 + int(share * len(leads))).values) if len(leads) else 0.0


class Summary(NamedTuple):
    """Labelled rows, on the CPU. A multi-label row keeps all its scores and nothing by rank."""

    traits: Traits
    top: Tensor
    depths: Tensor  # at the kept ranks, and infinite for masks
    classes: Tensor  # at the leading ranks
    label_depths: Tensor
    labels: Tensor
    whole: Tensor  # the logits themselves, or no columns if the method does without
    places: Tensor  # each row's process, batch, and number in that batch
    tickets: Tensor  # see `Sample`
    strata: Tensor

    @classmethod
    def of(cls, batch: Batch, chunk: Chunk, options: Options, *rest: Tensor) -> "Summary":
        """`rest` is the places, the tickets and the strata."""
        logits = batch.logits(chunk)
        labels = chunk.labels
        whole = nothing = logits.new_empty(len(logits), 0, dtype=torch.float32)
        if options.keeps_whole_rows(batch.num_classes):
            whole = logits.clamp(max=_LARGEST).float()
        by_rank = nothing, nothing, nothing, labels.to(torch.int8)
        if not batch.multilabel:
            values, indices = sort(logits)
            ranks = kept_ranks(batch.num_classes, options.head).to(logits.device)
            depths = values[:, :1] - values.index_select(1, ranks)
            label_depths = values[:, 0] - logits.gather(1, labels[:, None])[:, 0]
            by_rank = depths.float(), indices[:, :EXACT_RANKS].int(), label_depths.float(), labels
        # Copies, since a loader may write its next batch over this one.
        fields = (t.to("cpu", copy=True) for t in (logits.amax(1).double(), *by_rank, whole))
        return cls._make([Traits.of(batch, chunk), *fields, *rest])

    def with_masks(self, level: float) -> "Summary":
        """Once the level is known, puts every mask infinitely far down."""
        reach = ((self.top - level) * (1 - _DEPTH_ROUNDING)).clamp(max=_LARGEST).float()
        return self._replace(
            depths=self.depths.masked_fill(self.depths >= reach[:, None], math.inf),
            whole=torch.threshold(self.whole, level, -math.inf),
        )

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    def choices(self, weights: Tensor, counts: Tensor) -> Choices:
        if not self.multilabel:
            return Choices(self.depths, self.label_depths, weights, counts)
        known = self.labels != UNKNOWN
        z = self.whole[known]
        against = torch.where(self.labels[known] == 1, -z, z).clamp(min=0)
        weights = weights[:, None].expand_as(known)[known]
        return Choices(functional.pad(z.abs()[:, None], (1, 0)), against, weights, z.new_ones(2))
