"""The default for three or more classes: `RankSlopes`, whose log-slopes are linear in its weights.

So the mean of folds, the mixture of candidates and the way back to the temperature are all one map
of the same size. The method's outputs are the logarithms of its slopes over the start's.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.methods.priors import BOLD, BY_CLASS, TIMID, Information, Parameters
from order_calib.fitting.methods.ramps import Ramps
from order_calib.fitting.minimise import cache_sized, minimise, with_gradient
from order_calib.fitting.problem import Problem
from order_calib.fitting.segments import Segments
from order_calib.fitting.start import Start
from order_calib.maps.rank_slopes import RankSlopes, strict_tempering
from order_calib.reference.rank_slopes import CONTROLS

# Each method's candidates.
_PRIORS = {"auto": {"oi": TIMID, "op": BY_CLASS}, "oi": {"oi": BOLD}, "op": {"op": BY_CLASS}}
# With few wrong rows, the folds cannot tell a good fit from a lucky one, so the prior is tighter.
# It is as wide as it can be once the start's loss over all rows is this many nats.
_NATS_TO_JUDGE = 150
# If the classes' weights come out so many times larger than their prior, a wider prior is tried
# too. It is at most so many times wider.
_FAR_LARGER = 1.35
_MOST_WIDENED = 2.5
_STEPS = 60
_TOLERANCE = 1e-3


class RankSlopesMethod(Method):
    view: Segments

    def __init__(self, problem: Problem, name: str) -> None:
        segments = Segments.cut(problem, problem.head)
        self.ramps = Ramps(problem, segments)
        self.priors = _PRIORS[name]
        unit = self.ramps.features.secants * (problem.start.slope / problem.slope)
        super().__init__(problem, segments.in_logs_of(unit))
        self.start = torch.zeros_like(unit)
        self.start_name = problem.start.name

    def fit(self) -> Iterator[Candidate]:
        losses, pulls = with_gradient(lambda logs: [self.view.losses(logs)])(self.start)
        information = Information.of(self.ramps, pulls, self.folds.weights)
        boldness = min(float(losses @ self.folds.weights) / _NATS_TO_JUDGE, 1)
        for name, bold in self.priors.items():
            prior = TIMID.toward(bold, boldness)
            view = self.view.without_absent_classes() if prior.bias else self.view
            parameters = Parameters(self.ramps, prior, information)
            candidate, numbers = self._train(name, view, parameters)
            yield candidate
            size = parameters.class_size(numbers) if prior.bias else 0
            if size > _FAR_LARGER:
                wider = Parameters(self.ramps, prior.wider(min(size, _MOST_WIDENED)), information)
                yield self._train(name, view, wider)[0]

    def _train(self, name: str, view: Segments, parameters: Parameters) -> tuple[Candidate, Tensor]:
        def losses(numbers: Tensor) -> Iterator[Tensor]:
            yield numbers.square().sum(1) / 2
            for rows in cache_sized(view.gaps):
                logs = self.ramps.log_factors(*parameters.model(numbers), rows)
                yield (view[rows].losses(logs) * self.folds.training[:, rows]).sum(1)

        curvature = 1 + parameters.curvature
        start = curvature.new_zeros(self.folds.count, len(curvature))
        found = minimise(with_gradient(losses), start, curvature, _STEPS, _TOLERANCE)
        models = list(zip(*parameters.model(found.parameters), strict=True))
        return self.candidate(name, models, found.converged), found.parameters

    def predict(self, model: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return self.ramps.log_factors(*model, rows)

    def build(self, parts: Parts) -> RankSlopes:
        problem = self.problem
        sizes = self.ramps.sizes
        if not parts and problem.start == Start(problem.slope):
            return strict_tempering(problem.num_classes, problem.slope, problem.head)
        shared = self.start.new_zeros((sizes.row_ramps + 1) * CONTROLS + sizes.gap_ramps)
        by_class = []
        for share, candidate in parts:
            for fold_shared, fold_own in candidate.models:
                shared += share / self.folds.count * fold_shared
                if len(fold_own):
                    by_class.append(share / self.folds.count * fold_own)
        return self.ramps.map(shared, torch.stack(by_class).sum(0) if by_class else None)
