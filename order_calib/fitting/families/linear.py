"""Trains a correction that is linear in each class's evidence: a bias, a diagonal and a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.fitting.cross_validation import Part, Trained
from order_calib.fitting.folds import Folds
from order_calib.fitting.minimise import minimise
from order_calib.fitting.whole_rows import WholeRows

_STEPS = 150
_COMMON_PRECISION = 1.0
# Lower log-probabilities would pass through denormals, which are slow.
_NO_MASS = -40


class Terms(NamedTuple):
    """Each field may have an axis of folds."""

    bias: Tensor
    diagonal: Tensor
    common: Tensor  # added to the whole diagonal
    mixing: Tensor  # with no columns if there is no matrix

    def of(self, seen: Tensor) -> Tensor:
        out = torch.addcmul(
            self.bias[..., None, :], (self.diagonal + self.common)[..., None, :], seen
        )
        return out.add_(seen @ self.mixing.mT) if self.mixing.numel() else out

    def flat(self) -> Tensor:
        return torch.cat([*self[:3], self.mixing.flatten(-2)], -1)


class LinearFit:
    """Each call of `train` goes on from where the last one ended."""

    def __init__(self, view: WholeRows, base: Tensor, seen: Tensor, full: bool) -> None:
        self.view, self.base, self.seen = view, base, seen
        self.width, self.columns = base.shape[1], base.shape[1] * full
        self._last: Tensor | None = None

    def _unflat(self, flat: Tensor) -> Terms:
        bias, diagonal, common, mixing = flat.split(
            [self.width, self.width, 1, self.width * self.columns], -1
        )
        return Terms(bias, diagonal, common, mixing.unflatten(-1, (self.width, self.columns)))

    def _sums(self, pulls: Tensor, seen: Tensor) -> Tensor:
        """The transpose of `Terms.of`."""
        diagonal = (pulls * seen).sum(-2)
        return Terms(
            pulls.sum(-2),
            diagonal,
            diagonal.sum(-1, keepdim=True),
            pulls.mT @ seen[:, : self.columns],
        ).flat()

    def train(
        self, folds: Folds, bias: float, diagonal: float, mixing: float, tolerance: float
    ) -> Trained:
        """The numbers are precisions: the penalty is half of each times its weights' squares."""
        precision = self.base.new_zeros(2 * self.width + 1 + self.width * self.columns)
        for field, value in zip(
            self._unflat(precision), (bias, diagonal, _COMMON_PRECISION, mixing), strict=True
        ):
            field.fill_(value)
        view, curvature = self.view, precision + 1
        for rows in view.chunks():
            p = (self.base[rows] + view.masks[rows]).softmax(1)
            curvature += self._sums(
                p * (1 - p) * folds.weights[rows, None], self.seen[rows].square()
            )

        def objective(parameters: Tensor) -> tuple[Tensor, Tensor]:
            gradient = parameters * precision
            loss = (parameters * gradient).sum(1) / 2
            for rows in view.chunks():
                logs = (
                    self._unflat(parameters)
                    .of(self.seen[rows])
                    .add_(self.base[rows] + view.masks[rows])
                    .log_softmax(2)
                )
                labels, weights = (
                    view.labels[rows, None].expand(folds.count, -1, 1),
                    folds.training[:, rows, None],
                )
                loss -= (logs.gather(2, labels) * weights).sum((1, 2))
                pulls = (
                    logs.clamp_(min=_NO_MASS).exp_().mul_(weights).scatter_add_(2, labels, -weights)
                )
                gradient += self._sums(pulls, self.seen[rows])
            return loss, gradient

        start = (
            torch.zeros_like(precision).repeat(folds.count, 1) if self._last is None else self._last
        )
        self._last, converged, _ = minimise(objective, start, curvature, _STEPS, tolerance)
        return Trained(list(self._last), converged)

    def predict(self, model: Tensor, rows: Tensor) -> Tensor:
        return self.base[rows] + self._unflat(model).of(self.seen[rows])

    def mean(self, parts: Sequence[Part]) -> Terms:
        flat = torch.stack(
            [part.share * torch.stack(list(part.models)).mean(0) for part in parts]
        ).sum(0)
        return Terms(*(field.clone() for field in self._unflat(flat)))
