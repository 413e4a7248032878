"""Finds rows that are copies of others: repeated, oversampled or augmented.

Equal scores alone prove nothing, since a forest or a rounded file repeats its few values by chance.
A copy also repeats the label, and that is telling where the label is a surprise. So the test is
whether wrong rows sit in tight clumps that hold their own label and no other.
"""

import math

import torch
from torch import Tensor

from order_calib.independence.traits import Traits, scrambled

_PROBES, _FEWEST_PROBES, _NEIGHBOURS = 96, 12, 96
_DISTANCES_AT_ONCE = 2**20
# A clump ends where the next row is this many times further away, by a gap that is this unlikely
# among rows that are spread evenly over up to so many dimensions.
_LEAST_JUMP, _CHANCE, _MOST_DIMENSIONS = 1.5, 1 / 200, 4
# The share of probes that must sit in a clump.
_CLUMPED = 0.3
# Near copies are sought among this many rows on each side, along one coordinate.
_WINDOW = 1024
# A later pass over the same examples repeats their margins with this correlation at least.
_SHORTEST_PASS, _PASS_CORRELATION = 32, 0.4


def originals(traits: Traits) -> Tensor:
    """For each row, the one that stands for it and all its copies."""
    rows = torch.arange(len(traits.label), device="cpu")
    if period := _period(traits):
        return originals(traits.at(rows[:period]))[rows % period]

    bits = traits.point.view(torch.int32)
    codes = scrambled(torch.arange(1, bits.shape[1] + 1, device="cpu"))
    keys = scrambled(-1 - traits.label)
    for column, code in zip(bits.T, codes, strict=True):
        keys += column.long() * code
    _, cell, counts = keys.unique(return_inverse=True, return_counts=True)
    # Not the first copy: those of shuffled copies would crowd at the start, like a run.
    mixed = scrambled(rows + 1).argsort()
    chosen = mixed[torch.full_like(counts, len(rows)).scatter_reduce(0, cell[mixed], rows, "amin")]
    points, labels = traits.point[chosen].double(), traits.label[chosen]

    hardest = traits.margin.argsort(stable=True)
    hardest = hardest[: max(int((traits.margin < 0).sum()), _FEWEST_PROBES)]
    probes = cell[hardest[:: math.ceil(len(hardest) / _PROBES)]]
    radius = _clump_radius(points, labels, counts, probes)
    if radius is None:
        return rows
    return chosen[_centres(points, labels, radius)[cell] if radius else cell]


def _period(traits: Traits) -> int:
    """The length of one pass, if the rows are several passes over the same examples, or else 0."""
    count, label = len(traits.label), traits.label
    if count < 2 * _SHORTEST_PASS:
        return 0
    ranks = traits.margin.unique(return_inverse=True)[1].double()
    # Differences, so that a trend or a run is no likeness.
    steps = ranks.diff()
    likeness = torch.fft.irfft(torch.fft.rfft(steps, 2 * count).abs().square())
    period = int(likeness[_SHORTEST_PASS : count // 2 + 1].argmax()) + _SHORTEST_PASS
    alike = likeness[period] > _PASS_CORRELATION * likeness[0] * (1 - period / count)
    return period if alike and torch.equal(label[period:], label[:-period]) else 0


def _clump_radius(points: Tensor, labels: Tensor, counts: Tensor, probes: Tensor) -> float | None:
    """How far apart copies lie, or None if there are none. The points are distinct rows."""
    if len(points) < _FEWEST_PROBES:
        return None
    squares, count = points.square().sum(1), min(_NEIGHBOURS, len(points))
    nearest = torch.cat(
        [
            torch.addmm(squares, points[some], points.T, alpha=-2)
            .topk(count, largest=False)
            .indices
            for some in probes.split(max(1, _DISTANCES_AT_ONCE // len(points)))
        ]
    )
    distances, order = (points[nearest] - points[probes, None]).norm(dim=2).sort(stable=True)
    nearest = nearest.gather(1, order)[:, :-1]

    pure = (labels[nearest] == labels[probes, None]).cumprod(1).bool()
    # A clump of most of a label's rows is only a class that stands apart.
    peers = (labels == labels[probes, None]).sum(1, keepdim=True)
    pure &= 2 * torch.arange(pure.shape[1], device="cpu") < peers
    inside, outside = distances[:, :-1], distances[:, 1:]
    jumps = (outside / inside).nan_to_num(1).log()
    dimensions = min(max(points.shape[1] - 1, 1), _MOST_DIMENSIONS)
    evidence = (counts[nearest].cumsum(1) - 1) * dimensions * jumps
    best, edge = torch.where(pure & (jumps > math.log(_LEAST_JUMP)), evidence, 0).max(1, True)
    clumped = best > -math.log(_CHANCE)
    if clumped.double().mean() < _CLUMPED:
        return None
    return float((inside * outside).sqrt().gather(1, edge)[clumped].median())


def _centres(points: Tensor, labels: Tensor, radius: float) -> Tensor:
    """For each point, the first of its label within `radius`, or the one that stands for that."""
    order = points[:, points.var(0).argmax()].argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    points, labels, earlier = points[order], labels[order], torch.empty_like(order)
    for start in range(0, len(order), _WINDOW):
        own, reach = slice(start, start + _WINDOW), slice(max(start - _WINDOW, 0), start + _WINDOW)
        near = torch.cdist(points[own], points[reach]) <= radius
        near &= labels[own, None] == labels[reach]
        near.diagonal(start - reach.start).fill_(True)
        earlier[own] = near.byte().argmax(1) + reach.start
    # Two more links join a clump that is wider than the radius, and cannot swallow a dense class.
    return torch.empty_like(order).scatter(0, order, order[earlier[earlier[earlier]]])
