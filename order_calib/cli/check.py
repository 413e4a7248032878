"""Compares every backend that can run here with the reference."""

import functools
import itertools
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import order_calib as oc
from order_calib.maps.curves import Curves
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import Sizes
from order_calib.runtime import backends
from order_calib.runtime.backends import Backend

# One width for each design of the row kernels.
_WIDTHS = (2, 3, 10, 100, 1000, 4096, 5000)
_TOLERANCE = 1e-3


def _cases() -> Iterator[tuple[str, nn.Module, Callable, int]]:
    """A name, what holds the parameters, a function of that and the scores, and their width."""
    call, fused = nn.Module.__call__, functools.partial(oc.order_preserving, activation="softplus")
    ops: dict[str, Callable] = {"order_preserving": lambda m, x: fused(x, *m)}
    ops["sort and cumsum_unsort"] = lambda m, x: oc.cumsum_unsort(*oc.sort(x), *m)
    for width, (name, op) in itertools.product(_WIDTHS, ops.items()):
        yield f"{name}, {width} classes", nn.ParameterList([torch.randn(width)]), op, width
    yield "head and tail", oc.nn.OrderInvariant(20000, 8, head=8), call, 20000
    yield "lookup", oc.nn.Diagonal(activation="tanh"), call, 100
    yield "temperature", oc.nn.Temperature(), call, 100
    for width in (10, 100, 5000):
        yield f"module, {width} classes", oc.nn.OrderInvariant(width, 8), call, width
    for hidden in [(8,), (50, 50), (64, 64)]:
        yield f"integrate {hidden}", oc.nn.Integrand(hidden, activation="tanh"), oc.integrate, 10
        f = oc.nn.Monotonic(hidden, context_features=1, activation="tanh")
        yield f"monotonic {hidden}", f, lambda f, x: f(x, x.detach().round()[..., None]), 10
    for width, head in [(10, None), (1000, None), (20000, 8)]:
        slopes = RankSlopes(width, head, Sizes(3, 2, 2, 2), by_class=True).requires_grad_(False)
        slopes.knots.copy_(torch.tensor([0, 1, 2, 5, 1, 3]))
        yield f"calibrator of {width}", oc.Calibrator(slopes, width, -1, False, False), call, width
    curves = Curves(10, 1).requires_grad_(False)
    yield "multi-label", oc.Calibrator(curves, 10, -1, False, False, multilabel=True), call, 10


def _results(module: nn.Module, call: Callable, x: Tensor, grad: Tensor, backend: Backend) -> list:
    # A calibrator's kernels serve only calls that need no gradient.
    trains = not isinstance(module, oc.Calibrator)
    x = x.to(backend.device_type, copy=True).requires_grad_(trains)
    module.to(x)
    with backends.use(backend):
        out = call(module, x)
        sources = [x, *module.parameters()]
        gradients = torch.autograd.grad(out, sources, grad.to(x)) if trains else ()
    return [t.detach().cpu().double() for t in (out, *gradients)]


def run_check(_: object = None) -> tuple[dict[str, Any], str]:
    """Versions, each backend's largest relative error and failures, and the verdict `passed`."""
    native = [b for b in backends.available() if b is not backends.REFERENCE]
    found: dict[str, Any] = {b.name: {"largest_error": 0.0, "failures": []} for b in native}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, module, call, width in _cases():
            for parameter in module.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            x, grad = torch.randn(2, 5, width)
            x[0] = x[0].round()
            expected = _results(module, call, x.double(), grad, backends.REFERENCE)
            for backend in native:
                own = found[backend.name]
                try:
                    actual = _results(module, call, x.float(), grad, backend)
                except RuntimeError as error:
                    own["failures"].append(f"{name}: {error}")
                    continue
                pairs = zip(actual, expected, strict=True)
                errors = [(a - e).norm() / e.norm().clamp(min=1e-9) for a, e in pairs]
                worst = float(torch.stack(errors).max().nan_to_num(1))
                own["largest_error"] = max(own["largest_error"], worst)
                ranks = (torch.searchsorted(t.sort().values, t) for t in (x, actual[0]))
                is_op = isinstance(module, nn.ParameterList)
                if worst > _TOLERANCE or (is_op and not torch.equal(*ranks)):
                    own["failures"].append(name)
    passed = not any(result["failures"] for result in found.values())
    installed = versions()
    lines = [f"{name:12} {version}" for name, version in installed.items()]
    for name, own in found.items():
        verdict = "FAILED " + "; ".join(own["failures"]) if own["failures"] else "ok"
        lines.append(f"{name:12} largest relative error {own['largest_error']:.1e}: {verdict}")
    if installed["gpu"] != "none" and "cuda" not in found:
        lines.append("The GPU has no kernels in this build, and runs the reference.")
    verdict = "Every backend agrees with the reference." if passed else "FAILED."
    lines.append(verdict if found else "No native kernels: everything runs on the reference.")
    return {"versions": installed, "backends": found, "passed": passed}, "\n".join(lines)


def versions() -> dict[str, str]:
    return {
        "order_calib": oc.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }
