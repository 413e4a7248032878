"""Cuts the line of scores into the pieces of a curve, and counts each fold's labels along it.

A curve's loss needs only those counts, so its training takes the same time for any number of rows.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.independence.folds import Folds
from order_calib.fitting.temperature import WRONG_ROWS
from order_calib.fitting.whole_rows import LoneScores
from order_calib.reference.curve import edges

# Knots lie this far apart in the asinh of the distance from the centre, or further if there would
# be too many.
_KNOT_STEP = 0.4
_MOST_KNOTS = 40
# Labels are counted at so many points of each piece.
_POINTS_A_PIECE = 6
# The unit of distance is the one within which this share of each class lies.
_NEAR = 0.25
# The centre is found among all positives, and about so many of the other scores.
_MOST_SCORES = 2**18


class Pieces:
    """Attributes:
    centre: The score that best parts the classes. Knots are densest there, and 0 is one too.
    places: Each piece's middle, as the asinh of its distance from the centre in `unit`s.
    between, signs: Whether each piece lies between 0 and the centre, and its side of 0.
    counts, positives: (folds + 1, labels, points): the weight of training rows at `grid`, and last
        of all rows. The labels are softened as in Platt's fit, but by the temperature's prior: half
        of its wrong rows are among the positives, and half among the negatives.
    """

    def __init__(self, scores: Tensor, view: LoneScores, folds: Folds) -> None:
        counted = view.counted
        positive = view.labels == 1
        weights = folds.weights.double()[:, None] * counted
        if weights.shape[1] > 1:
            # What a label's rows are worth depends on its positives, which a sample weights less.
            own, every = (w.sum(0) / w.square().sum(0) for w in (weights * positive, weights))
            weights *= (own / every).nan_to_num(1)
        self.centre, self.unit = _centre_and_unit(
            scores[counted], positive[counted], weights[counted]
        )
        bounds = self._bounds(scores, scores[counted])
        self.knots = bounds[1:-1]
        self.places = self._place(bounds).unfold(0, 2, 1).mean(1)
        middles = bounds.unfold(0, 2, 1).mean(1)
        self.between = (middles * (middles - self.centre) < 0).double()
        self.signs = middles.sign()

        shares = torch.arange(_POINTS_A_PIECE).double() / _POINTS_A_PIECE
        points = torch.lerp(bounds[:-1, None], bounds[1:, None], shares)
        self.grid = torch.cat([points.flatten(), bounds[-1:]])
        self._point = torch.bucketize(scores, self.grid[1:-1], right=True)
        past = (scores - self.grid[self._point]) / self.grid.diff()[self._point]
        self._past = past.nan_to_num(0).clamp(0, 1)

        sides = self._count(positive, folds, weights)
        totals = sides.sum((2, 3), keepdim=True)
        flipped = sides * (WRONG_ROWS / 2) / (totals + WRONG_ROWS)
        self.counts = sides.sum(0)
        self.positives = sides[1] - flipped[1] + flipped[0]
        self.log_odds = float((totals[:, -1] + 1).log().diff(dim=0))

    def _place(self, scores: Tensor) -> Tensor:
        return ((scores - self.centre) / self.unit).asinh()

    def _bounds(self, scores: Tensor, counted: Tensor) -> Tensor:
        """The knots, and beyond them an end for each outer piece."""
        low = high = 0.0
        if len(counted):
            low, high = map(float, self._place(counted).aminmax())
        step = max(_KNOT_STEP, (high - low) / _MOST_KNOTS)
        first = min(math.ceil(low / step + 0.5), 0)
        last = max(math.floor(high / step - 0.5), 0)
        knots = self.centre + self.unit * (torch.arange(first, last + 1).double() * step).sinh()
        # Knots are served in float32.
        knots = functional.pad(knots, (0, 1)).float().unique().double()
        lowest = scores.amin().minimum(knots[:1] - self.unit * step)
        highest = scores.amax().maximum(knots[-1:] + self.unit * step)
        return torch.cat([lowest, knots, highest])

    def _count(self, positive: Tensor, folds: Folds, weights: Tensor) -> Tensor:
        """Negatives and positives. A row's weight is split between the two points around it."""
        shape = torch.Size([2, folds.count + 1, positive.shape[1], len(self.grid)])
        side_and_fold = positive * shape[1] + folds.of_row[:, None]
        line = side_and_fold * shape[2] + torch.arange(shape[2])
        cells = (line * shape[3] + self._point).flatten()
        held = cells.bincount((weights * (1 - self._past)).flatten(), shape.numel())
        held += (cells + 1).bincount((weights * self._past).flatten(), shape.numel())
        held = held.view(shape)
        return (held.sum(1, keepdim=True) - held * (folds.count > 1)).clamp(min=0)

    def ramps(self, scores: Tensor, origin: float) -> Tensor:
        """(scores, pieces): how much of each piece lies between `origin` and each score."""
        low, high = edges(self.knots)
        return scores[:, None].clamp(low, high) - torch.full_like(low, origin).clamp(low, high)

    def heights(self, slopes: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
        """The images of some rows' scores, under (labels, pieces) slopes."""
        at_grid = self.ramps(self.grid, 0.0) @ slopes.T + offsets
        points = self._point[rows]
        under, over = at_grid.gather(0, points), at_grid.gather(0, points + 1)
        return torch.lerp(under, over, self._past[rows]).float()


def _centre_and_unit(scores: Tensor, positive: Tensor, weights: Tensor) -> tuple[float, float]:
    if not len(scores):
        return 0.0, 1.0
    kept = positive | (torch.arange(len(scores)) % math.ceil(len(scores) / _MOST_SCORES) == 0)
    values, places = scores[kept].unique(return_inverse=True)
    masses = torch.stack(
        [places.bincount((weights * side)[kept]) for side in (~positive, positive)]
    )
    negatives, positives = functional.normalize(masses, p=1, eps=1e-300)
    split = int((negatives - positives).cumsum(0).argmax())
    centre = float(values[split : split + 2].mean())
    distances, order = (values - centre).abs().sort()
    within = (negatives + positives)[order].cumsum(0)
    near = distances[(within >= _NEAR * within[-1]) & (distances > 0)]
    return centre, float(near[0]) if len(near) else 1.0
