"""A module calls its network whenever anything could tell that it had not."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import order_calib as oc
from order_calib.nn.layers import Dense, mlp
from order_calib.nn.sorted_map import SortedMap
from tests.samples import assert_same_bits, module_gradients, shaken


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        if function is torch.Tensor.detach:
            return result.as_subclass(cls)
        return 2 * result if function is nn.functional.linear else result


def wider(net):
    net[0], net[2] = Dense(4, 9), Dense(9, 6)


WATCHERS = {
    "nothing": lambda net: None,
    "hook on the net": lambda net: net.register_forward_hook(lambda _, __, out: 2 * out),
    "hook": lambda net: net[0].register_forward_hook(lambda _, __, out: out.tanh()),
    "pre-hook": lambda net: net[1].register_forward_pre_hook(lambda _, args: args[0] - 1),
    "backward hook": lambda net: net[2].register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "backward pre-hook": lambda net: net[1].register_full_backward_pre_hook(
        lambda _, g: (2 * g[0],)
    ),
    "global hook": lambda net: nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: out + 1 if layer is net[0] else out
    ),
    "new forward": lambda net: setattr(net[1], "forward", torch.tanh),
    "new layer": lambda net: net.insert(1, nn.Sigmoid()),
    "another activation": lambda net: net.__setitem__(3, nn.Tanh()),
    "other widths": wider,
    "more layers": lambda net: net.extend([nn.ReLU(), *mlp(4, (), 4)]),
    "pruning": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    "weight norm": lambda net: parametrizations.weight_norm(net[2]),
    "a subclass": lambda net: setattr(
        net[2], "weight", nn.Parameter(net[2].weight.data.as_subclass(Doubling))
    ),
    "a transposed weight": lambda net: setattr(net[2].weight, "data", torch.randn(5, 6).T),
    "another type": lambda net: net[2].double(),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_same_results_and_gradients(name, monkeypatch):
    module, (x, grad) = shaken(oc.nn.OrderInvariant(4, (5, 6))), torch.randn(2, 7, 4)
    watcher = WATCHERS[name](module.net)
    with watcher if hasattr(watcher, "__enter__") else contextlib.nullcontext():
        actual = module_gradients(module, x, grad)
        monkeypatch.setattr(type(module), "map_along", SortedMap.map_along)
        torch.testing.assert_close(actual, module_gradients(module, x, grad), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hidden", [5, 65])
def test_autocast_changes_nothing(backend, hidden):
    module, x = shaken(oc.nn.OrderInvariant(4, hidden)), torch.randn(7, 4)
    with torch.autocast(x.device.type):
        actual = module(x)
    assert_same_bits(actual, module(x))


def test_a_module_on_another_device_is_refused():
    with pytest.raises(ValueError, match="same device"):
        oc.nn.OrderPreserving(4).to("meta")(torch.randn(2, 4))
