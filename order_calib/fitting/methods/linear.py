"""Corrections that are linear in each class's evidence: a bias, a diagonal and a matrix."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.method import Candidate, Method, Parts
from order_calib.fitting.minimise import cache_sized, losses_and_pulls, minimise
from order_calib.fitting.problem import Problem
from order_calib.fitting.whole_rows import WholeRows
from order_calib.maps.baselines import Affine, own_log_probabilities
from order_calib.maps.built import built
from order_calib.nn.served import Map

PENALTIES = (1e5, 1e4, 1e3, 1e2, 1e1, 1.0)
# A logit is a few units, so a bias takes only this share of the penalty on the matrix. So does the
# diagonal, which is pulled to its own mean: that bounds a class with no rows.
_BIAS_PENALTY = 1 / 25
# The precision of that mean.
_COMMON_PRECISION = 1.0
# The held-out loss can rise a little and fall again as a penalty is relaxed, but not from here.
_HOPELESS = 1.03
# Folds are trained together up to so many weights in all. L-BFGS holds some 25 copies of those.
_WEIGHTS_AT_ONCE = 2**22
_STEPS = 150
_AFFINE_TOLERANCE = 2e-5


class Precisions(NamedTuple):
    """A Gaussian prior: one over the variance of each kind of weight."""

    bias: float
    diagonal: float
    mixing: float
    settings: dict[str, Any]  # for the report


class Terms(NamedTuple):
    """Each field may have an axis of folds."""

    bias: Tensor
    diagonal: Tensor
    common: Tensor  # added to the whole diagonal
    mixing: Tensor  # with no columns if there is no matrix

    def of(self, evidence: Tensor) -> Tensor:
        diagonal = self.diagonal + self.common
        out = torch.addcmul(self.bias[..., None, :], diagonal[..., None, :], evidence)
        return out.add_(evidence @ self.mixing.mT) if self.mixing.numel() else out


class LinearMethod(Method):
    """A subclass sets the `start` that is corrected, and these."""

    view: WholeRows
    evidence: Tensor
    columns: int  # of the matrix

    def _terms(self, flat: Tensor) -> Terms:
        width = self.problem.num_classes
        bias, diagonal, common, mixing = flat.split([width, width, 1, width * self.columns], -1)
        return Terms(bias, diagonal, common, mixing.unflatten(-1, (width, self.columns)))

    def _sums(self, pulls: Tensor, evidence: Tensor) -> Tensor:
        """The transpose of `Terms.of`."""
        diagonal = (pulls * evidence).sum(-2)
        mixing = (pulls.mT @ evidence[:, : self.columns]).flatten(-2)
        return torch.cat([pulls.sum(-2), diagonal, diagonal.sum(-1, keepdim=True), mixing], -1)

    def train(
        self, name: str, priors: Sequence[Precisions], tolerance: float
    ) -> Iterator[Candidate]:
        """The priors must widen. Each goes on from where the last one ended."""
        view = self.view
        folds = self.folds
        evidence = self.evidence
        base = self.start + view.masks + self.problem.absences()
        curvature = base.new_ones((2 + self.columns) * base.shape[1] + 1)
        # Each part of the rows makes a pass over the matrix, so it should be at least as large.
        parts = cache_sized(base, max(self.columns, 1))
        for rows in parts:
            p = base[rows].softmax(1)
            curvature += self._sums(p * (1 - p) * folds.weights[rows, None], evidence[rows] ** 2)
        precision = torch.zeros_like(curvature)

        def objective(training: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
            gradient = parameters * precision
            loss = (parameters * gradient).sum(1) / 2
            for rows in parts:
                logits = self._terms(parameters).of(evidence[rows]).add_(base[rows])
                losses, pulls = losses_and_pulls(logits, view.labels[rows])
                loss += (losses * training[:, rows]).sum(1)
                gradient += self._sums(pulls.mul_(training[:, rows, None]), evidence[rows])
            return loss, gradient

        trainings = folds.training.split(max(_WEIGHTS_AT_ONCE // len(precision), 1))
        found = [precision.repeat(len(training), 1) for training in trainings]
        best = math.inf
        for bias, diagonal, mixing, settings in priors:
            values = bias, diagonal, _COMMON_PRECISION, mixing
            for field, value in zip(self._terms(precision), values, strict=True):
                field.fill_(value)
            converged = True
            for i, training in enumerate(trainings):
                own = functools.partial(objective, training)
                found[i], done, _ = minimise(
                    own, found[i], curvature + precision, _STEPS, tolerance
                )
                converged &= done
            models = [model for together in found for model in together]
            candidate = self.candidate(name, models, converged, **settings)
            yield candidate
            best = min(best, candidate.loss)
            if candidate.loss > _HOPELESS * best:
                return

    def predict(self, model: Tensor, rows: Tensor) -> Tensor:
        return self.start[rows] + self._terms(model).of(self.evidence[rows])

    def tensors(self, parts: Parts, centre: Tensor) -> dict[str, Tensor]:
        """Those of the map, whose evidence has not had `centre` taken from it."""
        ((share, candidate),) = parts
        mean = self._terms(share * torch.stack(list(candidate.models)).mean(0))
        tensors = {"bias": mean.of(-centre[None])[0], "diagonal": mean.diagonal + mean.common}
        if self.columns:
            tensors["mixing"] = mean.mixing.clone()
        return tensors


class AffineMethod(LinearMethod):
    """The baselines: vector and matrix scaling, and Dirichlet calibration."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, WholeRows(problem))
        self.kind = problem.options.method
        if self.kind == "dirichlet":
            self.start = own_log_probabilities(self.start, self.view.slope)
        self.evidence = self.start
        self.columns = 0 if self.kind == "vector" else problem.num_classes

    def fit(self) -> Iterator[Candidate]:
        given = self.problem.options.penalty
        priors = []
        for penalty in PENALTIES if given is None else [given]:
            gentle = 2 * penalty * _BIAS_PENALTY
            priors.append(Precisions(gentle, gentle, 2 * penalty, {"penalty": penalty}))
        return self.train(self.kind, priors, _AFFINE_TOLERANCE)

    def build(self, parts: Parts) -> Map:
        if not parts:
            return super().build(parts)
        tensors = self.tensors(parts, torch.zeros_like(self.start[0]))
        tensors["log_slope"] = self.start.new_tensor(math.log(self.view.slope))
        return built(lambda: Affine(self.problem.num_classes, -1, self.kind), tensors)
