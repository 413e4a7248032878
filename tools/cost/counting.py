"""Runs cases in the emulator, and joins their counts to the machine code."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from unittest import mock

import torch

from order_calib.runtime import backends
from tests.emulator import harness
from tools.cost import model, sass
from tools.cost.workloads import Case

Passes = dict[str, list[model.Launch]]
Kernels = dict[str, sass.Kernel]


@dataclasses.dataclass(frozen=True)
class Counted:
    """A case's launches: all of a small batch, and the first blocks of one of full size."""

    case: Case
    small: Passes
    full: Passes

    def launches(self) -> list[model.Launch]:
        return [each for part in (*self.small.values(), *self.full.values()) for each in part]

    def works(self, title: str, kernels: Kernels) -> dict[str, Counter[str]]:
        """The work of each kernel in one pass over the small batch."""
        works: dict[str, Counter[str]] = defaultdict(Counter)
        for launch in self.small[title]:
            works[launch["kernel"]] += model.work(launch, kernels[launch["kernel"]])
        return works

    def estimates(self, title: str, kernels: Kernels) -> Counter[str]:
        """The estimate for each kernel in one pass over the full batch."""
        estimates: Counter[str] = Counter()
        elements = self.case.full_rows * self.case.width
        for launch in self.full[title]:
            name = launch["kernel"]
            estimates[name] += model.estimate(launch, kernels[name], elements)
        return estimates

    def estimate(self, kernels: Kernels) -> float:
        ours = sum(self.estimates(title, kernels).total() for title in self.full)
        return ours + self.case.pytorch_estimate


def count(emulator: harness.Emulator, case: Case) -> Counted:
    small = _count_passes(emulator, case, case.rows)
    with _zeroed_memory(emulator):
        full = _count_passes(emulator, case, case.full_rows)
    return Counted(case, small, full)


@contextlib.contextmanager
def _zeroed_memory(emulator: harness.Emulator) -> Iterator[None]:
    """The blocks that run may read what others would have written. Zero is a harmless index."""
    with (
        mock.patch.object(emulator, "scratch_byte", 0),
        mock.patch.object(torch, "empty_like", torch.zeros_like),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ):
        yield


def _count_passes(emulator: harness.Emulator, case: Case, rows: int) -> Passes:
    torch.manual_seed(0)
    passes, share = {}, case.rows / rows
    with backends.use(emulator.backend), emulator.counting(share) as passes["forward"]:
        out = case.call(rows)
    if not out.requires_grad:
        return passes
    if case.needs_whole_forward and share < 1:
        out = case.call(rows)
    with backends.use(emulator.backend), emulator.counting(share) as passes["backward"]:
        out.backward(torch.ones_like(out))
    return passes


def assemble(counted: Iterable[Counted]) -> Kernels:
    names = defaultdict(set)
    for each in counted:
        for launch in each.launches():
            names[launch["module"]].add(launch["kernel"])
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        modules = pool.map(sass.assemble, map(ctypes.string_at, names), names.values())
        return {name: kernel for module in modules for name, kernel in module.items()}
