"""Cuts the line of scores into the pieces of a curve, and counts each fold's labels along it.

A curve's loss needs only those counts, so its training takes the same time for any number of rows.
"""

import math

import torch
from torch import Tensor

from order_calib.fitting.folds import Folds
from order_calib.fitting.whole_rows import LoneScores
from order_calib.reference.curve import edges

# Knots lie this far apart in the asinh of the distance from the centre, or further if there would
# be too many. Labels are counted at so many points of each piece.
_KNOT_STEP, _MOST_KNOTS, _POINTS_A_PIECE = 0.4, 40, 6
# The unit of distance is the one within which this share of each class lies.
_NEAR = 0.25
_MOST_SCORES = 2**18


class Pieces:
    """Attributes:
    centre: The score that best parts the classes. Knots are densest there, and 0 is one too.
    places: Each piece's middle, as the asinh of its distance from the centre in `unit`s.
    between, signs: Whether each piece lies between 0 and the centre, and its side of 0.
    negatives, positives: (folds, labels, points): the weight of training rows at `grid`.
    """

    def __init__(self, view: LoneScores, folds: Folds) -> None:
        counted, scores = view.counted, view.scores.double()
        weights = folds.weights.double()[:, None] * counted
        positives = float((weights * (view.labels == 1)).sum())
        self.log_odds = math.log((positives + 1) / (float(weights.sum()) - positives + 1))
        self.centre, self.unit = _centre_and_unit(
            scores[counted], view.labels[counted] == 1, weights[counted]
        )

        low, high = (
            (
                math.asinh((float(end) - self.centre) / self.unit)
                for end in scores[counted].aminmax()
            )
            if counted.any()
            else (0, 0)
        )
        step = max(_KNOT_STEP, (high - low) / _MOST_KNOTS)
        places = (
            torch.arange(
                min(math.ceil(low / step + 0.5), 0), max(math.floor(high / step - 0.5), 0) + 1
            ).double()
            * step
        )
        # Knots are served in float32.
        self.knots = (
            torch.cat([self.centre + self.unit * places.sinh(), places.new_zeros(1)])
            .float()
            .unique()
            .double()
        )
        lowest, highest = scores.aminmax()
        ends = [
            torch.minimum(lowest, self.knots[0] - self.unit * step),
            torch.maximum(highest, self.knots[-1] + self.unit * step),
        ]
        bounds = torch.cat([ends[0][None], self.knots, ends[1][None]])
        bound_places = ((bounds - self.centre) / self.unit).asinh()
        self.places = (bound_places[1:] + bound_places[:-1]) / 2
        middles = (bounds[1:] + bounds[:-1]) / 2
        self.between, self.signs = (middles * (middles - self.centre) < 0).double(), middles.sign()

        shares = torch.arange(_POINTS_A_PIECE).double() / _POINTS_A_PIECE
        self.grid = torch.cat(
            [torch.lerp(bounds[:-1, None], bounds[1:, None], shares).flatten(), bounds[-1:]]
        )
        self._point = (torch.bucketize(scores, self.grid, right=True) - 1).clamp(
            0, len(self.grid) - 2
        )
        self._past = (
            ((scores - self.grid[self._point]) / self.grid.diff()[self._point])
            .nan_to_num(0)
            .clamp(0, 1)
        )
        self.negatives, self.positives = self._count(view, folds, weights)

    def _count(self, view: LoneScores, folds: Folds, weights: Tensor) -> Tensor:
        """A row's weight is split between the two points around it."""
        shape = 2, folds.count, view.labels.shape[1], len(self.grid)
        lines = ((view.labels == 1) * folds.count + folds.of_row[:, None]) * shape[
            2
        ] + torch.arange(shape[2])
        cells = (lines * shape[3] + self._point).flatten()
        held = cells.bincount((weights * (1 - self._past)).flatten(), math.prod(shape))
        held = (
            held + (cells + 1).bincount((weights * self._past).flatten(), math.prod(shape))
        ).view(shape)
        return (held.sum(1, keepdim=True) - held).clamp(min=0)

    def ramps(self, scores: Tensor, origin: float) -> Tensor:
        """(scores, pieces): how much of each piece lies between `origin` and each score."""
        low, high = edges(self.knots)
        return scores[:, None].clamp(low, high) - torch.full_like(low, origin).clamp(low, high)

    def heights(self, slopes: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
        """The images of some rows' scores, under (labels, pieces) slopes."""
        at_grid, points = self.ramps(self.grid, 0.0) @ slopes.T + offsets, self._point[rows]
        return torch.lerp(
            at_grid.gather(0, points), at_grid.gather(0, points + 1), self._past[rows]
        ).float()


def _centre_and_unit(scores: Tensor, positive: Tensor, weights: Tensor) -> tuple[float, float]:
    if not len(scores):
        return 0.0, 1.0
    # Every positive is kept, since they may be few.
    kept = positive | (torch.arange(len(scores)) % math.ceil(len(scores) / _MOST_SCORES) == 0)
    values, places = scores[kept].unique(return_inverse=True)
    masses = [
        places.bincount(weights[kept] * (positive[kept] == side), len(values))
        for side in (False, True)
    ]
    negatives, positives = (mass / mass.sum().clamp(min=1e-300) for mass in masses)
    split = int((negatives - positives).cumsum(0).argmax())
    centre = float(values[split : split + 2].mean())
    distances, order = (values - centre).abs().sort()
    within = (negatives + positives)[order].cumsum(0)
    near = distances[(within >= _NEAR * within[-1]) & (distances > 0)]
    return centre, float(near[0]) if len(near) else 1.0
