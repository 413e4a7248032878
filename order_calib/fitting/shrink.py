"""Mixes a method's candidates with its start, as far as the held-out folds bear them out."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.progress import with_progress

# Shares are whole numbers of this many parts.
_PARTS = 5
# The mixture maximises its gain less this share of the 95 % interval's half width.
_CAUTION = 0.2
# It must save this many nats over all held-out rows, or the start is as good and is simpler.
_LEAST_NATS = 0.5


class Mixture(NamedTuple):
    parts: Parts  # for every candidate, even one with no share
    outputs: Tensor  # for each row, under the shares and the models that did not see it

    @property
    def used(self) -> Parts:
        return [(share, candidate) for share, candidate in self.parts if share]


def fit_and_shrink(method: Method) -> Mixture:
    options = method.problem.options
    folds = method.folds
    losses = method.view.losses
    candidates = method.fit() if method.problem.can_learn else ()
    best: dict[str, Candidate] = {}
    for candidate in with_progress(candidates, "Fitting", options.progress):
        rival = best.get(candidate.name)
        if candidate.loss < (rival.loss if rival else math.inf):
            best[candidate.name] = candidate
    if not best:
        return Mixture([], method.start)

    stacked = torch.stack([method.start, *(candidate.outputs for candidate in best.values())])
    # The first point of the grid is the start alone.
    grid = [
        [count / _PARTS for count in point]
        for point in itertools.product(range(_PARTS, -1, -1), repeat=len(stacked))
        if sum(point) == _PARTS and (options.guard or not point[0])
    ]
    baseline = losses(method.start)

    def mixed(point: int, rows: Tensor | slice = slice(None)) -> Tensor:
        return torch.tensordot(stacked.new_tensor(grid[point]), stacked[:, rows], 1)

    # One tensor for all points: a small one for each would pin the heap between the large ones.
    gains = folds.by_block(baseline).repeat(len(grid), 1)
    for point in range(len(grid)):
        gains[point] = folds.by_block(baseline - losses(mixed(point)))

    def choice(without_fold: int = -1) -> int:
        mean, margin = folds.mean_and_margin(gains, without_fold)
        return int((mean - _CAUTION * margin).nan_to_num(-math.inf).argmax())

    outputs = folds.held_out([choice(fold) for fold in range(folds.count)], mixed)
    final = choice()
    saved = (baseline - losses(outputs)) @ folds.weights
    if options.guard and not (final and saved > _LEAST_NATS):
        final = 0
        outputs = method.start
    return Mixture(list(zip(grid[final][1:], best.values(), strict=True)), outputs)
