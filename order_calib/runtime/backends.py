"""Chooses what runs a tensor, and is the only importer of the native module."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from order_calib.runtime import torch_private

ENVIRONMENT_VARIABLE = "ORDER_CALIB_BACKEND"


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """A set of native kernels, or the reference, which has none."""

    name: str
    kernels: Any = None
    device_type: str = "cpu"
    _answers: dict[tuple[Any, ...], int] = dataclasses.field(default_factory=dict, repr=False)

    def ask(self, question: str, fields: dict[str, Any]) -> int:
        """A number that only the native code knows, or 0 if it has no such kernel.

        This runs nothing. A question always has the same fields. See csrc/core/entry.h.
        """
        key = question, *fields.values()
        found = self._answers.get(key)
        if found is None:
            answer = getattr(self.kernels, f"ask_{question}", None)
            found = self._answers[key] = answer(fields, 0, 0, 0, 0, 0) if answer else 0
        return found

    def launch(self, kernel: str, device: torch.device, /, **fields: Any) -> None:
        """Runs a kernel, with the scratch that it asks for.

        `fields` are those of its Args in C++, by name. See csrc/bindings.cpp.
        """
        run = getattr(self.kernels, kernel)
        if self.device_type == "cpu":
            threads = torch.get_num_threads()
            if needed := run(fields, threads, 0, 0, 0, 0):
                _run_with_scratch(run, device, needed, fields, threads, 0, 0)
            return
        index = device.index
        previous = torch_private.enter_device(index)
        try:
            place = (0, index, torch_private.current_stream(index))
            if needed := run(fields, *place, 0, 0):
                _run_with_scratch(run, device, needed, fields, *place)
        finally:
            torch_private.leave_device(previous)


def _run_with_scratch(run: Callable[..., int], device: torch.device, size: int, *args: Any) -> None:
    # Freeing this while a GPU still works on it is safe: it belongs to the same stream.
    while size:  # a kernel of several steps may learn of their needs one by one
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        size = run(*args, scratch.data_ptr(), size)


REFERENCE = Backend("reference")

_chosen: dict[torch.device, Backend] = {}
_forced: Backend | None = None


@functools.cache
def _native_module() -> Any:
    try:
        from order_calib import _native
    except ImportError as error:
        warnings.warn(
            f"order_calib has no native kernels ({error}), so it runs on the slower plain-PyTorch "
            "reference. To build them, install GCC or Clang and Python's headers, and reinstall.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return _native


def _cuda_backend(index: int) -> Backend:
    native = _native_module()
    if native is None:
        return REFERENCE
    problem = "this is a ROCm build of torch"
    if not torch.version.hip:
        with torch.cuda.device(index):  # asking selects the device
            problem = native.cuda_problem(index)
    if not problem:
        return Backend("cuda", native.cuda_kernels(), "cuda")
    warnings.warn(
        f"order_calib cannot run its CUDA kernels on cuda:{index} ({problem}), so it uses the "
        "slower plain-PyTorch reference there. They need an NVIDIA GPU of sm_75 or later. "
        "Reinstall the package on this machine, with an nvcc on PATH that the driver supports.",
        RuntimeWarning,
        stacklevel=2,
    )
    return REFERENCE


def _cpu_backends() -> list[Backend]:
    native = _native_module()
    return [Backend(*named) for named in native.cpu_backends()] if native else []


def available() -> list[Backend]:
    """Every backend that can run here, the fastest for each device first."""
    found = _cpu_backends()
    if torch.cuda.is_available():
        found.append(select(torch.device("cuda", torch.cuda.current_device())))
    return [*(backend for backend in found if backend is not REFERENCE), REFERENCE]


def _choose(device: torch.device) -> Backend:
    name = os.environ.get(ENVIRONMENT_VARIABLE)
    if name == REFERENCE.name or device.type not in ("cpu", "cuda"):
        return REFERENCE
    if device.type == "cuda":
        # A fake tensor can name a GPU that is not there. It takes the registered ops, for shapes.
        present = device.index < torch.cuda.device_count()
        return _cuda_backend(device.index) if present else Backend("cuda", None, "cuda")
    choices = {backend.name: backend for backend in (*_cpu_backends(), REFERENCE)}
    if name and name not in choices:
        raise ValueError(
            f"{ENVIRONMENT_VARIABLE} must name a CPU backend that can run here "
            f"({', '.join(choices)}), and it is {name!r}."
        )
    return choices[name] if name else next(iter(choices.values()))


def select(device: torch.device) -> Backend:
    """The backend for tensors on `device`."""
    if _forced is not None and (_forced is REFERENCE or _forced.device_type == device.type):
        return _forced
    return _chosen.get(device) or _chosen.setdefault(device, _choose(device))


@torch_private.assume_constant_result
def ask(device: torch.device, question: str, **fields: Any) -> int:
    """`Backend.ask` as a constant for a compiler. `operator.index` makes a size one too."""
    return select(device).ask(question, fields)


@contextlib.contextmanager
def use(backend: Backend) -> Iterator[None]:
    """Forces one of `available()` in every thread, to compare backends.

    Run a backward pass under the same backend as its forward pass.
    """
    global _forced
    previous, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = previous


def backend(x: Tensor) -> str:
    """The name of what runs `x`: "cuda", "cpu-avx512", "cpu-avx2", "cpu" or "reference"."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, and it is a {type(x).__name__}.")
    return select(x.device).name
