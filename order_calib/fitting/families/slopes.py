"""The default for three or more classes: `RankSlopes`, whose log-slopes are linear in its weights.

So the mean of folds, the blend of candidates and the way back to the temperature are all one map of
the same size.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.fitting.cross_validation import Candidate, Part, Trained
from order_calib.fitting.family import Family, Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.segments import Segments
from order_calib.maps.built import built
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import (
    CLASS_WEIGHTS,
    CONTROLS,
    Seen,
    Sizes,
    Weights,
    factors,
    log_factors,
    see,
)


class Prior(NamedTuple):
    """The standard deviation of each kind of weight. They were tuned on calibration splits."""

    constant: float  # of a control, in every row
    trend: float  # of a control, for each standard deviation of a depth
    kink: float  # of one ramp's part in that trend
    gap_depth: float  # of a ramp of the gap's own depth
    together: float  # of all the controls at once, as a multiple of one's
    first_class: float = 0
    beside_gap: float = 0
    bias: float = 0


INVARIANT = Prior(constant=0.2, trend=0.07, kink=0.04, gap_depth=0.25, together=1.0)
BY_CLASS = Prior(0.3, 0.14, 0.15, 0.35, 0.9, first_class=0.2, beside_gap=0.22, bias=1.2)
# Folds with few wrong rows cannot tell a bold fit from a lucky one. So a prior is only as far from
# INVARIANT as the start's whole loss is toward this.
_NATS_TO_JUDGE = 150
# If the classes' weights come out far larger than their prior, a wider prior is tried too.
_FAR_LARGER, _MOST_ENLARGED = 1.35, 2.5
# The deviations for a class are those at 10 classes, and fall with this power of their number.
_CLASS_POWER = 0.2

# The knots whose depths the row's ramps read, and the ramps' edges in standard deviations.
_RAMP_KNOTS, _RAMP_EDGES, _LEAST_DEVIATION = (1, 2, 3, 5, 9, -1), (-3.0, -1.0, 0.0, 1.0, 3.0), 0.05
# The edges of the ramps of a gap's own depth, which is log(1 + nats).
_GAP_EDGES = (0.0, 0.7, 1.4, 2.1, 2.8, 5.0)
_CLASS_GAPS = 4
# Only so many classes, those that most often stand by a leading gap, get weights.
_MOST_CLASSES = 2048
_STEPS, _TOLERANCE = 60, 2e-4


class Both(Family):
    priors: ClassVar[dict[str, Prior]] = {"oi": INVARIANT, "op": BY_CLASS}
    adapts = True
    view: Segments

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view = Segments.cut(problem, problem.head)
        ranks = self.view.ranks
        columns = torch.arange(len(ranks))
        if problem.head is not None:
            # A second knot on the head's last rank: the segment of no length between is the tail's.
            columns = columns[ranks < problem.head]
            columns = torch.cat([columns, columns[-1:]])
        self.ranks, self.depths = ranks[columns], self.view.depths[:, columns]
        self.segments = len(columns) - 1
        self.start_name, self._class_size = problem.start.name, 0.0
        self._look()

    def _look(self) -> None:
        """Places the ramps, and works out what they see of each row."""
        like, count = self.depths, self.segments
        last = count - (self.problem.head is not None)
        knots = sorted({last if knot < 0 else min(knot, last) for knot in _RAMP_KNOTS})
        class_gaps = min(_CLASS_GAPS, last)
        places = torch.arange(1, count + 1).float().log() * (CONTROLS - 1) / math.log(max(count, 2))
        basis = (1 - (places[:, None] - torch.arange(CONTROLS)).abs()).clamp(min=0)

        classes = self.problem.summary.classes[:, : class_gaps + 1].long()
        frequency = classes.flatten().bincount()
        self.classes = frequency.argsort(descending=True, stable=True)[:_MOST_CLASSES]
        # The others share one more row, which stays at zero.
        rows = torch.full_like(frequency, len(self.classes)).scatter(
            0, self.classes, torch.arange(len(self.classes))
        )

        unbounded = like.new_tensor([0, math.inf]).expand(len(knots), 2)
        self.blank = Weights._make(
            [*self._scalars(), basis, unbounded, unbounded[:0], like[:0], like[:0]]
        )
        logs = see(like, classes, torch.tensor(knots), self.blank).row_ramps[:, :-1]
        self.deviations = logs.std(0, correction=0) + _LEAST_DEVIATION
        edges = logs.mean(0)[:, None] + self.deviations[:, None] * like.new_tensor(_RAMP_EDGES)
        self.ramp_knots = torch.tensor(knots).repeat_interleave(len(_RAMP_EDGES) - 1)
        self.blank = self.blank._replace(
            row_edges=edges.unfold(1, 2, 1).flatten(0, 1),
            gap_edges=like.new_tensor(_GAP_EDGES).unfold(0, 2, 1),
        )
        self.sizes = Sizes(count, len(self.ramp_knots), len(_GAP_EDGES) - 1, class_gaps)
        self.seen = see(like, rows[classes], self.ramp_knots, self.blank)
        self.start_slopes = self.seen.secants * (self.problem.start.slope / self.problem.slope)
        self.started = self.view.times(self._with_tail(self.start_slopes))

    def _scalars(self) -> Tensor:
        """The first fields of `Weights`."""
        slope, reach, leak, bend, _ = self.problem.start
        return self.depths.new_tensor([math.log(slope), reach * slope, leak, bend])

    def start(self) -> Tensor:
        return torch.zeros_like(self.start_slopes)

    def _with_tail(self, by_segment: Tensor) -> Tensor:
        """The view's segments under a head all take the last one's value."""
        tail = self.view.gaps.shape[1] - self.segments
        if not tail:
            return by_segment
        return torch.cat(
            [by_segment, by_segment[..., -1:].expand(*by_segment.shape[:-1], tail)], -1
        )

    def viewed(self, outputs: Tensor) -> Tensor:
        return self._with_tail(factors(outputs) * self.start_slopes)

    def losses(self, outputs: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.started[rows].losses_of_logs(self._with_tail(outputs))

    def candidates(self) -> Iterable[Candidate]:
        nats = float(self.losses(self.start()) @ self.problem.weights)
        boldness = min(nats / _NATS_TO_JUDGE, 1)
        for name, bold in self.priors.items():
            prior = Prior(*(a + boldness * (b - a) for a, b in zip(INVARIANT, bold, strict=True)))
            yield Candidate(name, prior, {})
            if prior.bias and self._class_size > _FAR_LARGER:
                size = min(self._class_size, _MOST_ENLARGED)
                yield Candidate(
                    name,
                    prior._replace(
                        first_class=size * prior.first_class, beside_gap=size * prior.beside_gap
                    ),
                    {},
                )

    def _logs(self, shared: Tensor, class_weights: Tensor, rows: Tensor | slice) -> Tensor:
        own = class_weights if class_weights.numel() else None
        return log_factors(Seen(*(t[rows] for t in self.seen)), self._weights(shared), own)

    def _weights(self, shared: Tensor) -> Weights:
        """`shared` is the row weights and then the gap weights."""
        rows, gaps = shared.split(
            [shared.shape[-1] - self.sizes.gap_ramps, self.sizes.gap_ramps], -1
        )
        return self.blank._replace(row_weights=rows.unflatten(-1, (-1, CONTROLS)), gap_weights=gaps)

    def _shared_prior(self, prior: Prior) -> Tensor:
        """A matrix that turns independent standard normal numbers into the shared weights."""
        like, ramps_a_knot = self.depths, len(_RAMP_EDGES) - 1

        def eye(size: int) -> Tensor:
            return torch.eye(size, dtype=like.dtype)

        one_knot = torch.cat(
            [like.new_full((1, ramps_a_knot), prior.trend), prior.kink * eye(ramps_a_knot)]
        )
        ramps = torch.kron(torch.diag(1 / self.deviations), one_knot)
        # The constant takes back each ramp's mean, so that a ramp changes nothing on average.
        ramps = torch.cat([ramps, -ramps @ self.seen.row_ramps[:, :-1].mean(0)[:, None]], 1)
        ramps = torch.cat([ramps, prior.constant * eye(ramps.shape[1])[-1:]])
        controls = torch.cat([eye(CONTROLS), like.new_full((1, CONTROLS), prior.together)])
        matrix = torch.block_diag(
            torch.kron(ramps, controls), prior.gap_depth * eye(self.sizes.gap_ramps)
        )
        # A gap ramp counts from its value at the first gap's mean.
        constant = slice(-self.sizes.gap_ramps - CONTROLS, -self.sizes.gap_ramps)
        matrix[:, constant] -= (matrix[:, constant.stop :] @ self.seen.gap_ramps[:, 0].mean(0))[
            :, None
        ]
        return matrix

    @functools.cached_property
    def _information(self) -> tuple[Tensor, Tensor]:
        """Guesses at the Hessian at the start, from each row's gradient: whole for the shared
        weights, and its diagonal for those of the classes."""
        logs = self.start().requires_grad_()
        with torch.enable_grad():
            (pulls,) = torch.autograd.grad(self.losses(logs).sum(), logs)
        # Past a few nats, a wrong row's loss is a line and has no curvature.
        pulls *= (self.problem.weights.sqrt() / pulls.sum(1).clamp(min=1).sqrt())[:, None]
        seen, on_controls = self.seen, pulls @ self.blank.basis
        by_row = (seen.row_ramps[:, :, None] * on_controls[:, None]).flatten(1)
        shared = torch.cat([by_row, (pulls[:, None] @ seen.gap_ramps)[:, 0]], 1)

        leading = pulls[:, : self.sizes.class_gaps]
        own = pulls.new_zeros(*seen.classes.shape, CLASS_WEIGHTS)
        own[:, 0, :CONTROLS], own[:, :-1, CONTROLS], own[:, 1:, CONTROLS + 1] = (
            on_controls,
            leading,
            leading,
        )
        own[..., -1] = functional.pad(leading * seen.closeness, (1, 1)).diff()
        by_class = own.new_zeros(len(self.classes) + 1, CLASS_WEIGHTS)
        return shared.T @ shared, by_class.index_add(
            0, seen.classes.flatten(), own.flatten(0, 1).square()
        )

    def train(self, recipe: Prior, folds: Folds) -> Trained:
        # The parameters are standard normal under the prior, and turned so that the guess at the
        # Hessian is diagonal.
        shared, by_class = self._information
        variances, axes = torch.linalg.eigh((root := self._shared_prior(recipe).double()).T @ root)
        root = (axes * variances.clamp(min=0).sqrt()).T
        curvature, turn = torch.linalg.eigh(root @ shared.double() @ root.T)
        root = (turn.T @ root).float()
        deviations = root.new_tensor(
            [recipe.first_class] * CONTROLS + [recipe.beside_gap] * 2 + [recipe.bias]
        )
        deviations = (
            deviations.repeat(len(by_class), 1)
            * (10 / min(self.problem.num_classes, _MOST_CLASSES)) ** _CLASS_POWER
        )
        deviations[-1] = 0
        deviations = deviations if recipe.bias else deviations[:0]
        curvature = torch.cat(
            [
                curvature.float().clamp(min=0),
                (by_class[: len(deviations)] * deviations.square()).flatten(),
            ]
        )

        def model(parameters: Tensor) -> tuple[Tensor, Tensor]:
            own = parameters[:, len(root) :].unflatten(1, deviations.shape) * deviations
            return parameters[:, : len(root)] @ root, own

        def losses(parameters: Tensor) -> Iterator[Tensor]:
            yield parameters.square().sum(1) / 2
            for rows in self.view.chunks():
                logs = self._logs(*model(parameters), rows)
                yield (self.losses(logs, rows) * folds.training[:, rows]).sum(1)

        found = minimise(
            with_gradient(losses),
            root.new_zeros(folds.count, len(curvature)),
            1 + curvature,
            _STEPS,
            _TOLERANCE,
        )
        if recipe.bias:
            # MacKay's update of the prior's variance. It falls short, so it scales the deviation.
            sizes, told = (
                t[..., len(root) :].unflatten(-1, deviations.shape)[..., :-1]
                for t in (found.parameters, curvature)
            )
            self._class_size = float(sizes.square().mean(0).sum() / (told / (1 + told)).sum())
        return Trained(list(zip(*model(found.parameters), strict=True)), found.converged)

    def predict(self, model: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return self._logs(*model, rows)

    def build(self, parts: Sequence[Part]) -> nn.Module:
        models = [(part.share / len(part.models), a, b) for part in parts for a, b in part.models]
        shared = torch.stack([share * weights for share, weights, _ in models]).sum(0)
        class_weights = None
        if own := [share * weights[:-1] for share, _, weights in models if len(weights)]:
            class_weights = shared.new_zeros(self.problem.num_classes, CLASS_WEIGHTS)
            class_weights[self.classes] = torch.stack(own).sum(0)
        sizes = self.sizes if own else self.sizes._replace(class_gaps=0)
        return self._map(
            torch.cat([self.ranks, self.ramp_knots]), sizes, self._weights(shared), class_weights
        )

    def plain(self) -> nn.Module:
        """Temperature scaling in strict order needs one segment. A bend or a leak needs all."""
        start = self.problem.start
        ranks = self.ranks if start.bend or start.leak < 1 else self.ranks[:2]
        sizes = Sizes(len(ranks) - 1, 0, 0, 0)
        scalars = self._scalars()
        weights = Weights(*scalars, *map(scalars.new_zeros, sizes.shapes()[len(scalars) :]))
        return self._map(ranks.clone(), sizes, weights, None)

    def _map(self, knots: Tensor, sizes: Sizes, weights: Weights, own: Tensor | None) -> RankSlopes:
        tensors = {"knots": knots, "weights": weights.pack()} | (
            {} if own is None else {"class_weights": own}
        )
        width, head = self.problem.num_classes, self.problem.head
        return built(lambda: RankSlopes(width, head, sizes, own is not None), tensors)


class Invariant(Both):
    priors: ClassVar[dict[str, Prior]] = {"oi": BY_CLASS._replace(bias=0)}


class ByClass(Both):
    priors: ClassVar[dict[str, Prior]] = {"op": BY_CLASS}
