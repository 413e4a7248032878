"""Timing and peak memory."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
Record = dict[str, Any]

ROUNDS = 11
# A race is steady when every call's interquartile range is at most this share of its median.
STEADY_SPREAD = 0.1
_ATTEMPTS = 6
# Past this, which a table shows as ±10 %, a timing is not quoted in the README.
QUOTABLE_SPREAD = 0.2
# Each contender's turn in a round lasts at least this long.
_TURN_SECONDS = 0.03


def _seconds(call: Call, repeats: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that torch's allocator held during the call, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def _summary(times: Sequence[float]) -> Record:
    low, median, high = statistics.quantiles(times, n=4)
    return {"seconds": float(f"{median:.4g}"), "spread": round((high - low) / median, 3)}


def _worst_spread(timings: Record) -> float:
    return max(timing["spread"] for timing in timings.values())


def unsteady(records: Sequence[Record]) -> list[str]:
    """The contenders whose timings in these records spread too widely to quote."""
    races = [value for record in records for value in record.values() if isinstance(value, dict)]
    return [
        name
        for timings in races
        for name, timing in timings.items()
        if isinstance(timing, dict) and timing.get("spread", 0) > QUOTABLE_SPREAD
    ]


def race(calls: Mapping[str, Call], device: torch.device, rounds: int = ROUNDS) -> Record:
    """Each call's median seconds, interquartile range as a share of that, and peak memory.

    The calls take turns, so that a noisy moment slows them all. A race that is not steady is run
    again, and the steadiest attempt counts, whoever it favours.
    """
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, round(_TURN_SECONDS / _seconds(call, 2, device)))
    attempts = []
    for _ in range(_ATTEMPTS):
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _, (name, call) in itertools.product(range(rounds), calls.items()):
            call()  # the caches and the heap are now as this call leaves them
            samples[name].append(_seconds(call, repeats[name], device))
        attempts.append({name: _summary(times) for name, times in samples.items()})
        if _worst_spread(attempts[-1]) <= STEADY_SPREAD:
            break
    return {
        name: timing | {"peak_bytes": peak_bytes(calls[name], device)}
        for name, timing in min(attempts, key=_worst_spread).items()
    }


def forward(function: Callable[..., Tensor], *inputs: Tensor) -> Call:
    return torch.no_grad()(lambda: function(*inputs))


def both_ways(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad: Tensor,
    parameters: Sequence[Tensor] = (),
) -> Call:
    """A forward and a backward pass, which returns the result and the gradients."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    sources = [*inputs, *parameters]

    def call() -> tuple[Tensor, ...]:
        out = function(*inputs)
        return out, *torch.autograd.grad(out, sources, grad)

    return call


def check(name: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong, by a relative error of {error:.2g}")


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled afresh for one static shape, which is the compiler's best case."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)
