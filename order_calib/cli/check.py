"""Compares every backend that can run here with the reference."""

import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from order_calib.runtime import backends
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import OPS, dispatch
from order_calib.runtime.op import Op

_TOLERANCE = 1e-3
# Their results keep the strict order of their first input.
_KEEP_ORDER = ("order_preserving", "map_rows", "map_network", "serve_networks")


def _results(op: Op, backend: Backend, dtype: torch.dtype) -> Iterator[list[Tensor]]:
    """For each of the op's samples: its first input, its result, and the gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if values.ndim > 1:
            values[0].round_(decimals=1)
        return values.to(backend.device_type, dtype).requires_grad_()

    with backends.use(backend):
        for inputs, options in op.samples(draw):
            found = [inputs[0], dispatch(op, inputs, options)[0]]
            sources = [t for t in inputs if t is not None and t.requires_grad]
            if sources:
                found += torch.autograd.grad(found[1], sources, draw(*found[1].shape))
            yield [t.detach().cpu().double() for t in found]


def _ranks(rows: Tensor) -> Tensor:
    return torch.searchsorted(rows.sort().values, rows)


def _largest_error(op: Op, backend: Backend, expected: list[list[Tensor]]) -> float:
    """A result that is NaN, or that has lost its order, has an error of 1."""
    errors = []
    for dtype in (torch.float32, torch.float64):
        for found, right in zip(list(_results(op, backend, dtype)), expected, strict=True):
            errors += [
                (a - b).norm() / b.norm().clamp(min=1e-9) for a, b in zip(found, right, strict=True)
            ]
            x, out, *_ = found
            if op.name in _KEEP_ORDER and not torch.equal(_ranks(x), _ranks(out)):
                return 1.0
    return float(torch.stack(errors).max().nan_to_num(1))


def check_backends(native: list[Backend]) -> dict[str, Any]:
    """Each backend's largest relative error, and the ops that have failed on it."""
    found: dict[str, Any] = {b.name: {"largest_error": 0.0, "failures": []} for b in native}
    for op in OPS:
        expected = list(_results(op, backends.REFERENCE, torch.float64))
        for backend in native:
            own = found[backend.name]
            try:
                error = _largest_error(op, backend, expected)
            except RuntimeError as failure:
                own["failures"].append(f"{op.name}: {failure}")
                continue
            own["largest_error"] = max(own["largest_error"], error)
            if error > _TOLERANCE:
                own["failures"].append(op.name)
    return found


def run_check(_: object = None) -> tuple[dict[str, Any], str]:
    """Versions, each backend's largest relative error and failures, and the verdict `passed`."""
    found = check_backends([b for b in backends.available() if b is not backends.REFERENCE])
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
