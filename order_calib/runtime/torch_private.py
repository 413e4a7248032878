"""The private names of torch that the package reads. Check these first under a new torch.

Modules and transforms also override methods that torch has for subclasses, such as
`_load_from_state_dict`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_code

PLAIN_TENSORS = (nn.Parameter, Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Whether vmap, grad or another transform of torch.func is running.
in_func_transform = torch._C._are_functorch_transforms_active
# How many modes, such as FakeTensorMode, are watching the dispatcher.
dispatch_modes = torch._C._len_torch_dispatch_stack
# Whether autocast is on for any device but MPS.
any_autocast = torch._C._is_any_autocast_enabled
# torch.jit.is_tracing at a third of the cost, for code that no compiler reads.
in_jit_trace = torch._C._is_tracing
has_storage = torch._C._has_storage
is_lazy_zero = Tensor._is_zerotensor
# Joins tensors of any shapes into one vector.
flattened = torch._C._nn.flatten_dense_tensors
# The type of a `Transform`'s `inv`.
InverseTransform = torch.distributions.transforms._InverseTransform


def assume_constant_result(function: _Function) -> _Function:
    """As in `torch.compiler`, whose own would import the compiler and so double our import time."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def current_stream(device: int) -> int:
    """The handle of a GPU's current stream, as Triton's and Inductor's launchers get it."""
    return torch._C._cuda_getCurrentRawStream(device)


def enter_device(device: int) -> int:
    """Selects a GPU, and returns what `leave_device` takes. This is `torch.cuda.device`, bare."""
    return torch._C._cuda_exchangeDevice(device)


def leave_device(previous: int) -> None:
    torch._C._cuda_maybeExchangeDevice(previous)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def are_untouched(modules: Sequence[nn.Module], kinds: Sequence[type[nn.Module]]) -> bool:
    """Whether calling each module runs the `forward` of its kind, and nothing else.

    A kernel may stand in for modules only if this holds.
    """
    if (
        module_code._global_forward_hooks
        or module_code._global_forward_pre_hooks
        or module_code._global_backward_hooks
        or module_code._global_backward_pre_hooks
        or len(modules) != len(kinds)
    ):
        return False
    for place, module in enumerate(modules):
        own = module.__dict__  # a module's attributes are slower to read
        if (
            type(module).forward is not kinds[place].forward
            or "forward" in own
            or own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
        ):
            return False
    return True


def children(module: nn.Module) -> Iterable[Any]:
    """`module.children()`, without its microseconds, and with any repeats."""
    return module._modules.values()


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """The same for two attributes. A parametrisation or FSDP takes them out of `_parameters`."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def own_buffers(module: nn.Module) -> Iterable[Tensor | None]:
    """`module.buffers(recurse=False)`, without its microseconds."""
    return module._buffers.values()


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, less its checks for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def members(module: torch.nn.Module, names: tuple[str, ...]) -> list[Any]:
    """A module's attributes. `Module.__getattr__` is far slower."""
    own = {**module._parameters, **module._buffers, **module._modules}
    return [own[name] if name in own else getattr(module, name) for name in names]


def uncompiled(module: nn.Module) -> Any:
    """The module inside a wrapper of `torch.compile`, or else the module itself."""
    return getattr(module, "_orig_mod", module)
