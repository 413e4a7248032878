"""L-BFGS on many independent problems at once, such as the folds of one model."""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Objective = Callable[[Tensor], tuple[Tensor, Tensor]]
# The last steps, each with the change that it made to the gradient, and one over their product.
_History = collections.deque[tuple[Tensor, ...]]

_HISTORY = 8
# A step must gain this share of what its slope promises.
_SUFFICIENT = 1e-4
# If it does not, the next is this share of its length.
_CUT = 0.3
# No parameter moves further than this in one step.
_LONGEST_STEP = 4.0
# Progress is judged over this many steps.
_LAST_STEPS = 2
# Running out of steps counts as convergence if the progress is under this many tolerances.
_NEARLY = 10
# A class this many nats under the top has no mass to speak of. Going deeper would bring denormals,
# which are slow.
NO_MASS = 40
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
    here = start
    loss, gradient = objective(here)
    history: _History = collections.deque(maxlen=_HISTORY)
    scale = length = torch.ones_like(loss)[:, None]
    losses = [loss]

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
        change = torch.where(useful, change, 0)
        if useful.any():
            history.append((step, change, torch.where(useful, 1 / bend, 0)))
        scale = torch.where(useful, bend / _dot(change, change / curvature), scale)

        here = torch.where(better, here + step, here)
        gradient = torch.where(better, new_gradient, gradient)
        loss = torch.where(better[:, 0], new_loss, loss)
        length = torch.where(better, 1, length * _CUT)
        # A failed step is no sign of the end, unless it promised too little to matter.
        unsure = ~better[:, 0] & ~(_dot(step, gradient)[:, 0].abs() <= tolerance * loss.abs())
        losses.append(torch.where(unsure, torch.inf, loss))
        if not unsure.any() and settled(tolerance):
            return Minimum(here, True, taken + 1)
    return Minimum(here, settled(_NEARLY * tolerance), steps)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _newton_step(gradient: Tensor, history: _History, first: Tensor) -> Tensor:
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
        total = parameters.new_zeros(len(parameters))
        gradient = torch.zeros_like(parameters)
        with torch.enable_grad():
            for term in losses(parameters):
                gradient += torch.autograd.grad(term.sum(), parameters)[0]
                total += term.detach()
        return total, gradient

    return objective


def losses_and_pulls(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The NLL of each choice along the last axis, and its gradient."""
    logs = logits.log_softmax(-1)
    labels = labels.expand(logits.shape[:-1])[..., None]
    losses = -logs.gather(-1, labels)
    pulls = logs.clamp_(min=-NO_MASS).exp_().scatter_add_(-1, labels, -torch.ones_like(losses))
    return losses[..., 0], pulls


def cache_sized(rows: Tensor, fewest: int = 1) -> list[slice]:
    size = max(fewest, _SCORES_AT_ONCE // rows[0].numel())
    return [slice(first, first + size) for first in range(0, len(rows), size)]
