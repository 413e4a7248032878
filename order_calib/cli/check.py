"""Compares every backend that can run here with the reference."""

import functools
import itertools
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import order_calib as oc
from order_calib import backends
from order_calib.maps.curves import Curves
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import Sizes

# One width for each design of the row kernels.
_WIDTHS = (2, 3, 10, 100, 1000, 4096, 5000)
_TOLERANCE = 1e-3


class _Case(nn.Module):
    """A function of the scores and of a parameter or module, whose gradients are compared too."""

    def __init__(self, function: Callable[[Tensor, Any], Tensor], trained: Any) -> None:
        super().__init__()
        self.function, self.trained = function, trained

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.trained)


def _cases() -> Iterator[tuple[str, nn.Module, int]]:
    fused = functools.partial(oc.order_preserving, activation="softplus")
    ops: dict[str, Callable] = {"order_preserving": fused}
    ops["sort and cumsum_unsort"] = lambda x, m: oc.cumsum_unsort(*oc.sort(x), m)
    for width, (name, op) in itertools.product(_WIDTHS, ops.items()):
        yield f"{name}, {width} classes", _Case(op, nn.Parameter(torch.randn(width))), width
    yield "head and tail", oc.nn.OrderInvariant(20000, 8, head=8), 20000
    yield "lookup", oc.nn.Diagonal(activation="tanh"), 100
    yield "temperature", oc.nn.Temperature(), 100
    for width in (10, 100, 5000):
        yield f"module, {width} classes", oc.nn.OrderInvariant(width, 8), width
    for hidden in [(8,), (50, 50), (64, 64)]:
        integrand = oc.nn.Integrand(hidden, activation="tanh")
        yield f"integrate {hidden}", _Case(lambda x, g: oc.integrate(g, x), integrand), 10
        f = oc.nn.Monotonic(hidden, context_features=1, activation="tanh")
        yield f"monotonic {hidden}", _Case(lambda x, f: f(x, x.detach().round()[..., None]), f), 10
    for width, head in [(10, None), (1000, None), (20000, 8)]:
        slopes = RankSlopes(width, head, Sizes(3, 2, 2, 2), by_class=True).requires_grad_(False)
        slopes.knots.copy_(torch.tensor([0, 1, 2, 5, 1, 3]))
        yield f"calibrator, {width} classes", oc.Calibrator(slopes, width, -1, False, False), width
    curves = Curves(10, 1).requires_grad_(False)
    yield "calibrator of labels", oc.Calibrator(curves, 10, -1, False, False, multilabel=True), 10


def _results(module: nn.Module, x: Tensor, grad: Tensor, backend: backends.Backend) -> list[Tensor]:
    # A calibrator's kernels serve only calls that need no gradient.
    trains = not isinstance(module, oc.Calibrator)
    x = x.to(backend.device_type, copy=True).requires_grad_(trains)
    module.to(x)
    with backends.use(backend):
        out = module(x)
        sources = [x, *module.parameters()]
        gradients = torch.autograd.grad(out, sources, grad.to(x)) if trains else ()
    return [t.detach().cpu().double() for t in (out, *gradients)]


def _order(x: Tensor) -> Tensor:
    return torch.searchsorted(x.sort().values, x.contiguous())


def run_check(chosen: list[backends.Backend] | None = None) -> dict[str, Any]:
    """Versions, each backend's largest relative error and failures, and the verdict `passed`."""
    native = [b for b in chosen or backends.available() if b is not backends.REFERENCE]
    found: dict[str, Any] = {b.name: {"largest_error": 0.0, "failures": []} for b in native}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, module, width in _cases():
            for parameter in module.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            x, grad = torch.randn(2, 5, width)
            x[0] = x[0].round()
            expected = _results(module, x.double(), grad, backends.REFERENCE)
            for backend in native:
                own = found[backend.name]
                try:
                    actual = _results(module, x.float(), grad, backend)
                except RuntimeError as error:
                    own["failures"].append(f"{name}: {error}")
                    continue
                pairs = zip(actual, expected, strict=True)
                errors = [(a - e).norm() / e.norm().clamp(min=1e-9) for a, e in pairs]
                worst = float(torch.stack(errors).max().nan_to_num(1))
                own["largest_error"] = max(own["largest_error"], worst)
                is_op = isinstance(getattr(module, "trained", None), Tensor)
                if worst > _TOLERANCE or (is_op and not torch.equal(_order(x), _order(actual[0]))):
                    own["failures"].append(name)
    passed = not any(result["failures"] for result in found.values())
    return {"versions": versions(), "backends": found, "passed": passed}


def versions() -> dict[str, str]:
    return {
        "order_calib": oc.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def describe(result: dict[str, Any]) -> str:
    lines = [f"{name:12} {version}" for name, version in result["versions"].items()]
    for name, found in result["backends"].items():
        verdict = "FAILED " + "; ".join(found["failures"]) if found["failures"] else "ok"
        lines.append(f"{name:12} largest relative error {found['largest_error']:.1e}: {verdict}")
    if result["versions"]["gpu"] != "none" and "cuda" not in result["backends"]:
        lines.append("The GPU has no kernels in this build, and runs the reference.")
    verdict = "Every backend agrees with the reference." if result["passed"] else "FAILED."
    alone = "No native kernels: everything runs on the reference."
    return "\n".join([*lines, verdict if result["backends"] else alone])
