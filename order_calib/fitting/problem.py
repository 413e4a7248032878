import dataclasses

import torch
from torch import Tensor

from order_calib.data.independence.folds import Folds
from order_calib.fitting.options import MAX_SORTED, Options
from order_calib.fitting.start import Start
from order_calib.fitting.summary import EXACT_RANKS, Summary

# No class is taken to be less likely to have been on offer than e to this power.
_MOST_ABSENT = -20.0


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that a method is given."""

    options: Options
    summary: Summary
    num_classes: int
    # Whether each score stands alone: one a row, or one a label.
    lone_scores: bool
    # A map that takes -65504 for the mask level is given the logits times this.
    shrinkage: float
    slope: float  # of temperature scaling
    start: Start  # of the default maps
    can_learn: bool  # whether these rows can teach a method anything beyond its start
    has_one_class: bool  # whether all labels are the same
    folds: Folds
    generator: torch.Generator

    @property
    def head(self) -> int | None:
        head = self.options.head or (EXACT_RANKS if self.num_classes > MAX_SORTED else None)
        return int(head) if head and head < self.num_classes else None

    @property
    def is_two_sided(self) -> bool:
        """Whether the map is a curve: of a score that stands alone, or of the difference of two."""
        return self.lone_scores or self.num_classes == 2

    @property
    def has_class_stage(self) -> bool:
        is_asked = self.options.default_maps and self.options.keep_predictions is False
        return is_asked and self.can_learn and not (self.is_two_sided or self.has_one_class)

    def absences(self) -> Tensor:
        """For each class, the logarithm of the chance that it could have been a label here.

        A class that is predicted n times and never a label was left out of these rows, but for a
        chance of exp(-n). Weights for classes are trained on the choice among the rest, or they
        would learn to suppress it.
        """
        predicted = self.summary.traits.prediction.bincount(self.folds.weights, self.num_classes)
        return predicted.neg().clamp(min=_MOST_ABSENT).index_fill(0, self.summary.labels, 0)
