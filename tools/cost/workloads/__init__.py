"""The calls that are counted. Every module in this folder lists its own in `CASES`."""

import dataclasses
import functools
import importlib
import math
import pkgutil
from collections.abc import Callable

import torch
from torch import Tensor

from tools.cost.model import ELEMENTS


@dataclasses.dataclass(frozen=True)
class Case:
    """A call on some rows. If its result has a gradient, the backward pass counts too.

    Attributes:
        call: Takes the count of rows.
        rows: As many as the emulator runs whole, for the bound.
        width: The elements in a row.
        budget: The most that the bound may be, in milliseconds for 2²⁴ elements.
        most_rows: A batch of full size has this many, or else enough for 2²⁴ elements.
        pytorch_estimate: The estimate for what PyTorch does between the kernels.
        needs_whole_forward: Whether the backward pass's work depends on what the forward pass
            saved. At full size the CPU's kernels then save that, so they must share its layout.
    """

    name: str
    call: Callable[[int], Tensor]
    rows: int
    width: int
    budget: float
    most_rows: int | None = None
    pytorch_estimate: float = 0.0
    needs_whole_forward: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.width

    @property
    def full_rows(self) -> int:
        """A whole number of small batches, so that every launch runs the same first rows."""
        return round((self.most_rows or ELEMENTS / self.width) / self.rows) * self.rows


@functools.cache
def _normal_values() -> Tensor:
    return torch.randn(2 * ELEMENTS, generator=torch.Generator().manual_seed(0))


def normal(*shape: int) -> Tensor:
    """Standard normal values, which are drawn only once for all cases. Do not change them."""
    return _normal_values()[: math.prod(shape)].view(shape)


def all_cases() -> list[Case]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in importlib.import_module(name).CASES]
