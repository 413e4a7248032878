"""L-BFGS on many independent problems at once, such as the folds of one model."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Objective = Callable[[Tensor], tuple[Tensor, Tensor]]

_HISTORY = 8
# A step must gain this share of what its slope promises, or it is cut to this share of its length.
_SUFFICIENT, _CUT = 1e-4, 0.3
# No parameter moves further than this in one step.
_LONGEST_STEP = 4.0
# Progress is judged over this many steps. Running out of steps is convergence all the same, if the
# progress is under this many times the tolerance.
_LAST_STEPS, _NEARLY = 2, 10
# Scores that are worked on at once. More would fall out of cache.
_SCORES_AT_ONCE = 2**17


class Minimum(NamedTuple):
    parameters: Tensor
    converged: bool
    steps: int


def minimise(
    objective: Objective,
    start: Tensor,
    curvature: Tensor,
    steps: int,
    tolerance: float,
) -> Minimum:
    """Stops once every problem's last steps have gained less than `tolerance` of its loss.

    Args:
        objective: From (problems, size) parameters to each problem's loss and its gradient.
        start: The first parameters.
        curvature: A positive guess at the Hessian's diagonal.
        steps: The most calls of `objective`.
    """
    here, (loss, gradient) = start, objective(start)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    scale = torch.ones_like(loss)[:, None]
    length, losses = scale, [loss]

    def settled(within: float) -> bool:
        gained = torch.stack(losses[-1 - _LAST_STEPS :]).amax(0) - loss
        return len(losses) > _LAST_STEPS and bool((gained <= within * loss.abs()).all())

    for taken in range(steps):
        step = -_newton_step(gradient, history, scale / curvature)
        step *= length * (_LONGEST_STEP / step.abs().amax(1, keepdim=True)).clamp(max=1)
        new_loss, new_gradient = objective(here + step)
        better = (new_loss - loss)[:, None] <= _SUFFICIENT * _dot(step, gradient)
        change = new_gradient - gradient
        bend = _dot(step, change)
        useful = better & (bend > torch.finfo(bend.dtype).tiny) & bend.isfinite()
        change, inverse_bend = torch.where(useful, change, 0), torch.where(useful, 1 / bend, 0)
        if useful.any():
            history = [*history[1 - _HISTORY :], (step, change, inverse_bend)]
        scale = torch.where(useful, bend / _dot(change, change / curvature), scale)

        here, gradient = (
            torch.where(better, here + step, here),
            torch.where(better, new_gradient, gradient),
        )
        loss, length = (
            torch.where(better[:, 0], new_loss, loss),
            torch.where(better, 1, length * _CUT),
        )
        # A failed step is no sign of the end, unless it promised too little to matter.
        unsure = ~better[:, 0] & ~(_dot(step, gradient)[:, 0].abs() <= tolerance * loss.abs())
        losses.append(torch.where(unsure, torch.inf, loss))
        if not unsure.any() and settled(tolerance):
            return Minimum(here, True, taken + 1)
    return Minimum(here, settled(_NEARLY * tolerance), steps)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _newton_step(
    gradient: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], first: Tensor
) -> Tensor:
    """The two loops of L-BFGS, around the inverse diagonal `first`."""
    shares = []
    for step, change, inverse_bend in reversed(history):
        shares.append(inverse_bend * _dot(step, gradient))
        gradient = torch.addcmul(gradient, shares[-1], change, value=-1)
    gradient = gradient * first
    for (step, change, inverse_bend), share in zip(history, reversed(shares), strict=True):
        gradient = torch.addcmul(gradient, share - inverse_bend * _dot(change, gradient), step)
    return gradient


def with_gradient(losses: Callable[[Tensor], Iterable[Tensor]]) -> Objective:
    """Adds up the terms of `losses`, differentiated one by one to save memory."""

    def objective(parameters: Tensor) -> tuple[Tensor, Tensor]:
        parameters = parameters.detach().requires_grad_()
        total, gradient = parameters.new_zeros(len(parameters)), torch.zeros_like(parameters)
        with torch.enable_grad():
            for term in losses(parameters):
                gradient += torch.autograd.grad(term.sum(), parameters)[0]
                total += term.detach()
        return total, gradient

    return objective


def chunks(rows: Tensor) -> list[slice]:
    size = max(1, _SCORES_AT_ONCE // rows[0].numel())
    return [slice(first, first + size) for first in range(0, len(rows), size)]
