"""The default for three or more classes: `RankSlopes`, whose log-slopes are linear in its weights.

So the mean of folds, the blend of candidates and the way back to the temperature are all one map of
the same size. The method's outputs are the logarithms of its slopes over the start's.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.methods.priors import BOLD, BY_CLASS, TIMID, Information, Parameters
from order_calib.fitting.methods.ramps import Ramps
from order_calib.fitting.minimise import chunks, minimise, with_gradient
from order_calib.fitting.problem import Problem
from order_calib.fitting.segments import Segments
from order_calib.fitting.start import Start
from order_calib.maps.rank_slopes import RankSlopes, strict_tempering, tempering
from order_calib.reference.rank_slopes import CONTROLS

# Each method's candidates.
_PRIORS = {"auto": {"oi": TIMID, "op": BY_CLASS}, "oi": {"oi": BOLD}, "op": {"op": BY_CLASS}}
# With few wrong rows, the folds cannot tell a good fit from a lucky one, so the prior is tighter.
# It is as wide as it can be once the start's loss over all rows is this many nats.
_NATS_TO_JUDGE = 150
# If the classes' weights come out far larger than their prior, a wider prior is tried too.
_FAR_LARGER, _MOST_WIDENED = 1.35, 2.5
_STEPS, _TOLERANCE = 60, 1e-3


class TemperatureMethod(Method):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, Segments.cut(problem))

    def build(self, parts: Parts) -> RankSlopes:
        return tempering(self.problem.num_classes, self.problem.slope)


class RankSlopesMethod(Method):
    view: Segments

    def __init__(self, problem: Problem, name: str) -> None:
        segments = Segments.cut(problem, problem.head)
        self.ramps, self.priors = Ramps(problem, segments), _PRIORS[name]
        unit = self.ramps.features.secants * (problem.start.slope / problem.slope)
        super().__init__(problem, segments.in_logs_of(unit))
        self.start, self.start_name = torch.zeros_like(unit), problem.start.name

    def fit(self) -> Iterator[Candidate]:
        with torch.enable_grad():
            losses = self.view.losses(logs := self.start.clone().requires_grad_())
            (pulls,) = torch.autograd.grad(losses.sum(), logs)
        information = Information.of(self.ramps, pulls, self.folds.weights)
        boldness = min(float(losses.detach() @ self.folds.weights) / _NATS_TO_JUDGE, 1)
        for name, bold in self.priors.items():
            prior = TIMID.toward(bold, boldness)
            view = self.view.without_absent_classes() if prior.bias else self.view
            parameters = Parameters(self.ramps, prior, information)
            candidate, numbers = self._train(name, view, parameters)
            yield candidate
            if prior.bias and (size := parameters.class_size(numbers)) > _FAR_LARGER:
                wider = Parameters(self.ramps, prior.wider(min(size, _MOST_WIDENED)), information)
                yield self._train(name, view, wider)[0]

    def _train(self, name: str, view: Segments, parameters: Parameters) -> tuple[Candidate, Tensor]:
        def losses(numbers: Tensor) -> Iterator[Tensor]:
            yield numbers.square().sum(1) / 2
            for rows in chunks(view.gaps):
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
        problem, sizes = self.problem, self.ramps.sizes
        if not parts and problem.start == Start(problem.slope):
            return strict_tempering(problem.num_classes, problem.slope, problem.head)
        models = [(share / len(c.models), a, b) for share, c in parts for a, b in c.models]
        zeros = self.start.new_zeros((sizes.row_ramps + 1) * CONTROLS + sizes.gap_ramps)
        shared = sum((share * weights for share, weights, _ in models), zeros)
        own = [share * weights for share, _, weights in models if len(weights)]
        return self.ramps.map(shared, torch.stack(own).sum(0) if own else None)
