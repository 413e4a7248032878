"""Blends a method's candidates with its start, as far as the held-out folds bear them out."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.method import Candidate, Method, Parts

# Shares are whole numbers of this many parts.
_PARTS = 5
# The blend maximises its gain less this share of the 95 % interval's half width.
_CAUTION = 0.2
# It must save this many nats over all held-out rows, or the start is as good and is simpler.
_LEAST_NATS = 0.5


class Blend(NamedTuple):
    parts: Parts  # for every candidate, even one with no share
    outputs: Tensor  # for each row, under the shares and the models that did not see it

    @property
    def used(self) -> Parts:
        return [(share, candidate) for share, candidate in self.parts if share]


def shrink(method: Method, candidates: Iterable[Candidate]) -> Blend:
    best: dict[str, Candidate] = {}
    for candidate in candidates:
        if candidate.loss < (best[candidate.name].loss if candidate.name in best else math.inf):
            best[candidate.name] = candidate
    if not best:
        return Blend([], method.start)

    folds, losses, guard = method.folds, method.view.losses, method.problem.options.guard
    stacked = torch.stack([method.start, *(candidate.outputs for candidate in best.values())])
    # The first point of the grid is the start alone.
    grid = [
        [count / _PARTS for count in point]
        for point in itertools.product(range(_PARTS, -1, -1), repeat=len(stacked))
        if sum(point) == _PARTS and (guard or not point[0])
    ]
    points, baseline = stacked.new_tensor(grid), losses(method.start)

    def mixed(point: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return torch.tensordot(point, stacked[:, rows], 1)

    # One tensor for all points: a small one for each would pin the heap between the large ones.
    totals = torch.stack([folds.totals(baseline)] * len(points))
    for point, own in zip(points, totals, strict=True):
        own.copy_(folds.totals(baseline - losses(mixed(point))))

    def choice(without: int = -1) -> int:
        mean, margin = folds.gain(totals, without)
        return int((mean - _CAUTION * margin).nan_to_num(-math.inf).argmax())

    outputs = folds.held_out([points[choice(fold)] for fold in range(folds.count)], mixed)
    final = choice()
    saved = float((baseline - losses(outputs)) @ folds.weights)
    if guard and not (final and saved > _LEAST_NATS):
        final, outputs = 0, method.start
    return Blend(list(zip(grid[final][1:], best.values(), strict=True)), outputs)
