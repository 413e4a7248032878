"""Every private name of torch that the package uses. Check these first under a new torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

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


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_bare(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` would run `kind.forward` and, but for global hooks, nothing else."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def weight_and_bias(layer: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    """Those that are parameters, without the microsecond that each attribute takes."""
    return layer._parameters.get("weight"), layer._parameters.get("bias")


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
