"""Clenshaw-Curtis quadrature of any elementwise function, with Leibniz's rule for the limits."""

import functools
import math
import types
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from order_calib.runtime import checks, torch_private
from order_calib.runtime.dispatch import has_values

Function = Callable[..., Tensor]

# Evaluations of the integrand that one chunk holds, unless a single node has more.
_CHUNK = 2**16


def _rule(steps: int) -> list[list[float]]:
    if steps == 0:
        return [[0.5 - 3**-0.5 / 2, 0.5], [0.5 + 3**-0.5 / 2, 0.5]]
    # The weights are the cosine transform of the Chebyshev polynomials' integrals.
    moments = np.zeros(steps + 1)
    moments[::2] = 2 / (1 - np.arange(0.0, steps + 1, 2) ** 2)
    weights = np.fft.irfft(moments, 2 * steps)[: steps + 1]
    weights[[0, -1]] /= 2
    return np.stack([np.sin(np.linspace(0, np.pi / 2, steps + 1)) ** 2, weights], 1).tolist()


_constant_rule = torch_private.assume_constant_result(_rule)


@functools.cache
def _cached_rule(steps: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_rule(steps), dtype=dtype, device="cpu", pin_memory=pinned)


def rule_for(steps: int, like: Tensor) -> Tensor:
    """The `steps + 1` pairs of a node in [0, 1] and its weight, computed in float64.

    With no steps it is Gauss's rule of two nodes. The cache is on the host, pinned for a GPU: a
    CUDA graph can capture a copy from there, and must own what is allocated on the device.
    """
    if is_traced() or torch_private.dispatch_modes():
        return torch.tensor(_constant_rule(int(steps)), dtype=like.dtype, device=like.device)
    return _cached_rule(steps, like.dtype, like.is_cuda).to(like.device, non_blocking=like.is_cuda)


def is_traced() -> bool:
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_private.in_func_transform()
    )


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
    rule = rule_for(steps, upper)
    parts = in_chunks(_quadrature, integrand, rule, upper.detach(), lower.detach(), context)
    total = functools.reduce(torch.add, parts)
    # Under a transform, `requires_grad` does not tell whether a limit has a derivative.
    may_vary = _is_transformed() and not torch.onnx.is_in_onnx_export()

    # Nodes that move with a limit would differentiate the rule, and not the integral. These
    # integrals have no length, and carry Leibniz's derivatives instead: the first four, because
    # their rule is exact for cubics.
    for limit, sign in [(upper, 1), (lower, -1)]:
        if limit.requires_grad or may_vary:
            total = total + sign * _quadrature(
                integrand, rule_for(0, limit), limit, limit.detach(), context
            )
    return total.contiguous()


def _is_transformed() -> bool:
    return is_traced() or torch_private.in_forward_ad()


def in_chunks(
    function: Function, integrand: Function, nodes: Tensor, like: Tensor, *rest: Tensor | None
) -> Iterator[Tensor]:
    """Yields `function(integrand, a few of the nodes, like, *rest)` until all nodes are done.

    Each node costs an evaluation for each element of `like`. The backward pass evaluates the nodes
    again, and so keeps none of the integrand's activations.
    """
    if _is_transformed():
        yield function(integrand, nodes, like, *rest)
        return
    recompute = torch.is_grad_enabled()
    if recompute and isinstance(integrand, torch.nn.Module):
        integrand = _with_present_parameters(integrand)
    # A GPU's random state cannot be read while a graph is captured.
    keep_state = not torch_private.is_capturing(like)
    for part in nodes.split(max(1, _CHUNK // max(1, like.numel()))):
        run: Function = functools.partial(function, integrand, part)
        if recompute:
            run = _repeating(run, functools.partial(function, _with_present_names(integrand), part))
            run = functools.partial(
                checkpoint, run, use_reentrant=False, preserve_rng_state=keep_state
            )
        with set_checkpoint_early_stop(False):
            result = run(like, *rest)
        yield result


def _with_present_names(function: Function) -> Function:
    """A copy whose variables keep their values, though a loop around it moves on."""
    if not isinstance(function, types.FunctionType):
        return function
    empty = types.CellType()
    closure = function.__closure__ or ()
    cells = [cell if cell == empty else types.CellType(cell.cell_contents) for cell in closure]
    twin = types.FunctionType(
        function.__code__, dict(function.__globals__), None, function.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _repeating(run: Function, again: Function) -> Function:
    """`run` and from then on `again`, which must give the same bits. Only a checksum is kept."""
    first = None

    def call(*args: Tensor | None) -> Tensor:
        nonlocal first
        result = run(*args) if first is None else again(*args)
        if not (result.requires_grad and has_values(result)):
            return result
        checksum = result.detach().flatten().view(torch.int16).cumsum(0).sum()
        if first is None:
            first = checksum
        if _would_wait(result):
            # The backward pass reads the second run's factor, so a mismatch makes its gradient NaN.
            return result * result.new_ones(()).masked_fill(checksum != first, math.nan)
        if checksum != first:
            raise RuntimeError(
                "The integrand gave other values in the backward pass than in the forward "
                "pass, so its gradient would be wrong. Keep it deterministic, leave what it "
                "reads unchanged until then, and in any function that it calls, bind a "
                "loop's variable, as in `lambda t, k=k: g(t) * k`. If a parametrisation changes "
                "at each call, as spectral_norm does, run both passes inside "
                "`torch.nn.utils.parametrize.cached()`."
            )
        return result

    return call


def _would_wait(x: Tensor) -> bool:
    """Whether Python would have to wait for a device, to read `x`."""
    return not x.is_cpu


def can_read(x: Tensor) -> bool:
    """Whether the work may depend on the values of `x`."""
    return has_values(x) and not torch_private.is_capturing(x)


def _with_present_parameters(module: torch.nn.Module) -> Function:
    """The backward pass may come after a `functional_call` has put other parameters back."""
    state: dict[str, Tensor] = dict(module.named_parameters())

    def call(*args: Tensor) -> Tensor:
        if all(state.get(name) is p for name, p in module.named_parameters()):
            return module(*args)
        return torch.func.functional_call(module, state, args)

    return call


def _quadrature(
    integrand: Function, rule: Tensor, upper: Tensor, lower: Tensor, context: Tensor | None
) -> Tensor:
    nodes, weights = rule.T.reshape(2, len(rule), *[1] * upper.ndim)
    t = lower * (1 - nodes) + upper * nodes
    return (evaluate(integrand, t, context) * weights).sum(0) * (upper - lower)


def evaluate(integrand: Function, t: Tensor, context: Tensor | None) -> Tensor:
    """The integrand at `t`, whose first axis holds nodes. The result broadcasts to `t`."""
    values = integrand(t) if context is None else integrand(t, context.expand(*t.shape, -1))
    checks.check_tensor("The integrand's result", values)
    # A constant may leave out leading axes.
    pairs = zip(reversed(values.shape), reversed(t.shape), strict=False)
    if values.ndim > t.ndim or any(a != b and a != 1 for a, b in pairs):
        raise ValueError(
            f"The integrand must give one value for each t: t is {tuple(t.shape)} and its result "
            f"is {tuple(values.shape)}. The first axis of t holds nodes."
        )
    return values
