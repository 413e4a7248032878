"""What a fit keeps of each row: its values at a few ranks, which stand for the rest."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from order_calib.ops.sort import sort
from order_calib.reference.weak_order import MASK_LEVEL

# Rows up to this width are kept whole.
KEPT_RANKS = 128
# The leading ranks that are always kept, and that networks give a slope each.
EXACT_RANKS = 16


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


@dataclasses.dataclass
class Summary:
    """Labelled rows, on the CPU."""

    values: Tensor  # at the kept ranks, with -inf for masks
    classes: Tensor  # at all of those ranks if that is the whole row, else at the first two
    label_values: Tensor
    labels: Tensor
    weights: Tensor
    whole: Tensor  # the logits themselves, or no columns if the method does without

    @classmethod
    def of(
        cls, logits: Tensor, labels: Tensor, weights: Tensor, ranks: Tensor, keep_whole: bool
    ) -> "Summary":
        values, indices = sort(logits)
        largest = torch.finfo(torch.float32).max
        values = values[:, ranks.to(logits.device)].clamp(max=largest).float()
        return cls(
            functional.threshold(values, MASK_LEVEL, -math.inf).cpu(),
            indices[:, : None if logits.shape[1] <= KEPT_RANKS else 2].int().cpu(),
            logits.gather(1, labels[:, None])[:, 0].clamp(max=largest).float().cpu(),
            labels.cpu(),
            weights,
            logits.float().cpu() if keep_whole else values.new_empty(len(values), 0, device="cpu"),
        )

    @classmethod
    def join(cls, parts: Sequence["Summary"]) -> "Summary":
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*(torch.cat([getattr(part, name) for part in parts]) for name in names))

    def __len__(self) -> int:
        return len(self.values)
