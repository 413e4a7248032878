from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def built(make: Callable[[], Module], tensors: Mapping[str, Tensor]) -> Module:
    """The module of `make`, holding exactly `tensors`.

    It is made on the meta device, where it takes no memory and draws no random numbers.
    """
    with torch.device("meta"):
        module = make()
    module.load_state_dict(tensors, assign=True)
    return module


def prefixed(prefix: str, module: nn.Module) -> dict[str, Tensor]:
    """The tensors of a module that is to be a part of another."""
    return module.state_dict(prefix=f"{prefix}.")
