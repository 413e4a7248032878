"""Clenshaw-Curtis quadrature of any elementwise function, with Leibniz's rule for the limits."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from order_calib import checks

Function = Callable[..., Tensor]
Rule = Sequence[tuple[float, float]]

# Evaluations of the integrand that one chunk holds, unless a single node has more.
_CHUNK = 2**16
# Exact for cubics, so an integral of no length has the true integral's first four derivatives.
_GAUSS: Rule = ((0.5 - 3**-0.5 / 2, 0.5), (0.5 + 3**-0.5 / 2, 0.5))


@functools.cache
def _clenshaw_curtis(steps: int) -> Rule:
    # The weights are the cosine transform of the Chebyshev polynomials' integrals.
    moments = np.zeros(steps + 1)
    moments[::2] = 2 / (1 - np.arange(0.0, steps + 1, 2) ** 2)
    weights = np.fft.irfft(moments, 2 * steps)[: steps + 1]
    weights[[0, -1]] /= 2
    nodes = np.sin(np.linspace(0, np.pi / 2, steps + 1)) ** 2
    return tuple(zip(nodes.tolist(), weights.tolist(), strict=True))


@torch.compiler.assume_constant_result
def clenshaw_curtis(steps: int) -> Rule:
    """The `steps + 1` pairs of a node and its weight for [0, 1], computed in float64."""
    return _clenshaw_curtis(steps)


def integrate(
    integrand: Function,
    upper: Tensor | float,
    lower: Tensor | float = 0.0,
    *,
    context: Tensor | None = None,
    steps: int = 50,
) -> Tensor:
    """The twin of `order_calib.integrate`."""
    upper, lower, context = checks.prepare_limits(upper, lower, context, steps)
    if not callable(integrand):
        raise TypeError(f"integrand must be callable, and it is a {type(integrand).__name__}.")
    rule = clenshaw_curtis(int(steps))
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    transformed = torch._C._are_functorch_transforms_active()
    dual = torch.autograd.forward_ad._current_level >= 0

    if traced or transformed or dual:
        total = _quadrature(integrand, lower.detach(), upper.detach(), context, rule)
    else:
        total = _in_chunks(integrand, lower.detach(), upper.detach(), context, rule)

    # Nodes that move with a limit would differentiate the rule, and not the integral. These terms
    # are zero, and carry Leibniz's derivatives instead.
    for limit, sign in [(upper, 1), (lower, -1)]:
        if limit.requires_grad or transformed or dual or torch.compiler.is_exporting():
            total = total + sign * _quadrature(integrand, limit.detach(), limit, context, _GAUSS)
    return total.contiguous()


def _in_chunks(
    integrand: Function, lower: Tensor, upper: Tensor, context: Tensor | None, rule: Rule
) -> Tensor:
    """Takes a few nodes at a time, and evaluates them again in the backward pass."""
    run: Function = _quadrature
    if torch.is_grad_enabled():
        run = functools.partial(checkpoint, _quadrature, use_reentrant=False)
        if isinstance(integrand, torch.nn.Module):
            integrand = _with_present_parameters(integrand)
    size = max(1, _CHUNK // max(1, upper.numel()))
    total = run(integrand, lower, upper, context, rule[:size])
    for first in range(size, len(rule), size):
        total = total + run(integrand, lower, upper, context, rule[first : first + size])
    return total


def _with_present_parameters(module: torch.nn.Module) -> Function:
    """The backward pass may come after a `functional_call` has put other parameters back."""
    state: dict[str, Tensor] = dict(module.named_parameters())

    def call(*args: Tensor) -> Tensor:
        if all(state.get(name) is p for name, p in module.named_parameters()):
            return module(*args)
        return torch.func.functional_call(module, state, args)

    return call


def _quadrature(
    integrand: Function, lower: Tensor, upper: Tensor, context: Tensor | None, rule: Rule
) -> Tensor:
    pairs = torch.tensor(rule, dtype=upper.dtype, device="cpu").to(upper.device, non_blocking=True)
    nodes, weights = pairs.T.reshape(2, len(rule), *[1] * upper.ndim)
    t = lower * (1 - nodes) + upper * nodes
    values = integrand(t) if context is None else integrand(t, context.expand(*t.shape, -1))
    _check_values(values, t)
    return (values * weights).sum(0) * (upper - lower)


def _check_values(values: Tensor, t: Tensor) -> None:
    checks.check_tensor("The integrand's result", values)
    # A constant may leave out leading axes.
    pairs = zip(reversed(values.shape), reversed(t.shape), strict=False)
    if values.ndim > t.ndim or any(a != b and a != 1 for a, b in pairs):
        raise ValueError(
            f"The integrand must give one value for each t: t is {tuple(t.shape)} and its result "
            f"is {tuple(values.shape)}. The first axis of t holds nodes."
        )
