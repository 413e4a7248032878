"""Finds the sections of the benchmark.

A section is a pair of functions in any module here. `NAME(device, logits)` yields records, and
`NAME_table(records)` draws them. A module that sets `CPU_ONLY` is left out of a run on a GPU.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.measure import Record


class Section(NamedTuple):
    run: Callable[[torch.device, Path], Iterator[Record]]
    table: Callable[[list[Record]], str]
    cpu_only: bool


def find() -> dict[str, Section]:
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        names = vars(importlib.import_module(f"benchmarks.{file.name}"))
        for name, run in names.items():
            if table := names.get(f"{name}_table"):
                found[name] = Section(run, table, names.get("CPU_ONLY", False))
    return found
