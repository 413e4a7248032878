"""The calls that are counted. Every module in this folder lists its own in `CASES`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Case:
    """A call on float32 tensors. If its result has a gradient, the backward pass counts too."""

    name: str
    elements: int
    budget: float  # the most that its bound may be, in milliseconds for 2²⁴ elements
    call: Callable[[], Tensor]


def all_cases() -> list[Case]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in importlib.import_module(name).CASES]
