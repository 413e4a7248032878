"""The default for three or more classes: `RankSlopes`, whose log-slopes are linear in its weights.

So the mean of folds, the blend of candidates and the way back to the temperature are all one map of
the same size. The family's outputs are the logarithms of its slopes over the start's.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from order_calib.fitting.cross_validation import Candidate, Part, Trained
from order_calib.fitting.families.priors import (
    BOLD,
    BY_CLASS,
    TIMID,
    Information,
    Parameters,
    Prior,
)
from order_calib.fitting.families.ramps import Ramps
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.segments import Segments
from order_calib.reference.rank_slopes import factors

# Folds with few wrong rows cannot tell a bold fit from a lucky one. So a prior is only as far from
# the timid one as the start's whole loss is toward this.
_NATS_TO_JUDGE = 150
# If the classes' weights come out far larger than their prior, a wider prior is tried too.
_FAR_LARGER, _MOST_WIDENED = 1.35, 2.5
_STEPS, _TOLERANCE = 60, 2e-4


class Both(Family):
    priors: ClassVar[dict[str, Prior]] = {"oi": TIMID, "op": BY_CLASS}
    adapts = True
    view: Segments

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view = Segments.cut(problem, problem.head)
        self.ramps = Ramps(problem, self.view)
        self.start_name, self._class_size = problem.start.name, 0.0
        self._start_slopes = self.ramps.seen.secants * (problem.start.slope / problem.slope)
        self._started = self.view.times(self._with_tail(self._start_slopes))

    def start(self) -> Tensor:
        return torch.zeros_like(self._start_slopes)

    def _with_tail(self, by_segment: Tensor) -> Tensor:
        """The view's segments under a head all take the last one's value."""
        if not (count := self.view.gaps.shape[1] - self.ramps.sizes.segments):
            return by_segment
        tail = by_segment[..., -1:].expand(*by_segment.shape[:-1], count)
        return torch.cat([by_segment, tail], -1)

    def viewed(self, outputs: Tensor) -> Tensor:
        return self._with_tail(factors(outputs) * self._start_slopes)

    def losses(self, outputs: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._started[rows].losses_of_logs(self._with_tail(outputs))

    def candidates(self) -> Iterable[Candidate]:
        nats = float(self.losses(self.start()) @ self.problem.weights)
        for name, bold in self.priors.items():
            prior = TIMID.toward(bold, min(nats / _NATS_TO_JUDGE, 1))
            yield Candidate(name, prior, {})
            # That candidate has been trained by now.
            if self._class_size > _FAR_LARGER:
                yield Candidate(name, prior.wider(min(self._class_size, _MOST_WIDENED)), {})

    @functools.cached_property
    def _information(self) -> Information:
        logs = self.start().requires_grad_()
        with torch.enable_grad():
            (pulls,) = torch.autograd.grad(self.losses(logs).sum(), logs)
        return Information.of(self.ramps, pulls, self.problem.weights)

    def train(self, recipe: Prior, folds: Folds) -> Trained:
        parameters = Parameters(self.ramps, recipe, self._information)

        def losses(numbers: Tensor) -> Iterator[Tensor]:
            yield numbers.square().sum(1) / 2
            for rows in self.view.chunks():
                logs = self.ramps.log_factors(*parameters.model(numbers), rows)
                yield (self.losses(logs, rows) * folds.training[:, rows]).sum(1)

        start = parameters.told.new_zeros(folds.count, len(parameters.told))
        found = minimise(with_gradient(losses), start, 1 + parameters.told, _STEPS, _TOLERANCE)
        self._class_size = parameters.class_size(found.parameters) if recipe.bias else 0.0
        return Trained(list(zip(*parameters.model(found.parameters), strict=True)), found.converged)

    def predict(self, model: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return self.ramps.log_factors(*model, rows)

    def build(self, parts: Sequence[Part]) -> nn.Module:
        models = [(part.share / len(part.models), a, b) for part in parts for a, b in part.models]
        shared = torch.stack([share * weights for share, weights, _ in models]).sum(0)
        own = [share * weights for share, _, weights in models if len(weights)]
        return self.ramps.map(shared, torch.stack(own).sum(0) if own else None)

    def plain(self) -> nn.Module:
        return self.ramps.plain()


class Invariant(Both):
    priors: ClassVar[dict[str, Prior]] = {"oi": BOLD}


class ByClass(Both):
    priors: ClassVar[dict[str, Prior]] = {"op": BY_CLASS}
