"""Lays out a `RankSlopes` for some rows: its knots, its ramps, and what they see of each row."""

import math

import torch
from torch import Tensor

from order_calib.data.arrays import selected
from order_calib.fitting.problem import Problem
from order_calib.fitting.segments import Segments
from order_calib.maps.built import built
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import (
    CLASS_WEIGHTS,
    CONTROLS,
    Sizes,
    Weights,
    features_of,
    log_factors,
)

# The knots whose depths the row's ramps read.
_RAMP_KNOTS = (1, 2, 3, 5, 9, -1)
# The edges of those ramps, in standard deviations, to which this is added so that none is 0.
_RAMP_EDGES = (-3.0, -1.0, 0.0, 1.0, 3.0)
_LEAST_DEVIATION = 0.05
RAMPS_A_KNOT = len(_RAMP_EDGES) - 1
# The edges of the ramps of a gap's own depth, which is log(1 + nats).
_GAP_EDGES = (0.0, 0.7, 1.4, 2.1, 2.8, 5.0)
_CLASS_GAPS = 4
# Only so many classes, those that most often stand by a leading gap, get weights.
MOST_CLASSES = 2048


class Ramps:
    """A model is two tensors. `shared` is the row weights and then the gap weights. `own` has a row
    for each of `classes` and a last one of zeros for the rest, or it has no rows."""

    def __init__(self, problem: Problem, view: Segments) -> None:
        self.problem = problem
        columns = torch.arange(len(view.ranks))
        if problem.head is not None:
            # A second knot on the head's last rank: the segment of no length between is the tail's.
            columns = columns[view.ranks < problem.head]
            columns = torch.cat([columns, columns[-1:]])
        self.ranks = view.ranks[columns]
        depths = view.depths[:, columns]
        segments = len(columns) - 1
        last = segments - 1 if problem.head else segments
        knots = torch.tensor(sorted({last if k < 0 else min(k, last) for k in _RAMP_KNOTS}))
        self.ramp_knots = knots.repeat_interleave(RAMPS_A_KNOT)
        self.sizes = Sizes(
            segments, len(self.ramp_knots), len(_GAP_EDGES) - 1, min(_CLASS_GAPS, last)
        )
        self.classes, rows = _frequent(
            problem.summary.classes[:, : self.sizes.class_gaps + 1].long()
        )

        slope, reach, leak, bend, _ = problem.start
        scalars = depths.new_tensor([math.log(slope), reach * slope, leak, bend])
        # Ramps with no edges give the depths themselves.
        whole = depths.new_tensor([0, math.inf]).expand(len(knots), 2)
        none = depths.new_zeros(0, 2)
        blank = Weights._make([*scalars, _basis(segments), whole, none, none, none])
        logs = features_of(depths, rows, knots, blank).row_ramps[:, :-1]
        self.deviations = logs.std(0, correction=0) + _LEAST_DEVIATION
        edges = logs.mean(0)[:, None] + self.deviations[:, None] * depths.new_tensor(_RAMP_EDGES)
        self.blank = blank._replace(
            row_edges=edges.unfold(1, 2, 1).flatten(0, 1),
            gap_edges=depths.new_tensor(_GAP_EDGES).unfold(0, 2, 1),
        )
        features = features_of(depths, rows, self.ramp_knots, self.blank)
        # Products over the ramps are twice as fast if each ramp is contiguous.
        by_ramp = features.gap_ramps.movedim(-1, 0).contiguous()
        self.features = features._replace(gap_ramps=by_ramp.movedim(0, -1))

    def _weights(self, shared: Tensor) -> Weights:
        rows, gaps = shared.tensor_split([-self.sizes.gap_ramps], -1)
        return self.blank._replace(row_weights=rows.unflatten(-1, (-1, CONTROLS)), gap_weights=gaps)

    def log_factors(self, shared: Tensor, own: Tensor, rows: Tensor | slice) -> Tensor:
        features = selected(self.features, rows)
        return log_factors(features, self._weights(shared), own if own.numel() else None)

    def map(self, shared: Tensor, own: Tensor | None) -> RankSlopes:
        width = self.problem.num_classes
        sizes = self.sizes
        knots = torch.cat([self.ranks, self.ramp_knots])
        tensors = {"knots": knots, "weights": self._weights(shared).pack()}
        if own is None:
            sizes = sizes._replace(class_gaps=0)
        else:
            tensors["class_weights"] = own.new_zeros(width, CLASS_WEIGHTS)
            tensors["class_weights"][self.classes] = own[:-1]
        return built(lambda: RankSlopes(width, self.problem.head, sizes, own is not None), tensors)


def _basis(segments: int) -> Tensor:
    """The controls lie at even steps in the logarithm of a segment's number."""
    places = (
        torch.arange(1, segments + 1).float().log() * (CONTROLS - 1) / math.log(max(segments, 2))
    )
    return (1 - (places[:, None] - torch.arange(CONTROLS)).abs()).clamp(min=0)


def _frequent(classes: Tensor) -> tuple[Tensor, Tensor]:
    """The classes that get weights, and each of `classes` as a row of those."""
    frequency = classes.flatten().bincount()
    chosen = frequency.argsort(descending=True, stable=True)[:MOST_CLASSES]
    rows = torch.full_like(frequency, len(chosen)).scatter(0, chosen, torch.arange(len(chosen)))
    return chosen, rows[classes]
