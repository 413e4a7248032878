"""`run_mlp` is `net(x)` to everything that can tell."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from order_calib.nn.layers import mlp, run_mlp
from tests.samples import assert_same_bits, with_gradients

WATCHERS = {
    "nothing": lambda net: None,
    "hook on the net": lambda net: net.register_forward_hook(lambda _, __, out: 2 * out),
    "hook": lambda net: net[0].register_forward_hook(lambda _, __, out: out.exp()),
    "pre-hook": lambda net: net[1].register_forward_pre_hook(lambda _, args: args[0] - 1),
    "backward hook": lambda net: net[2].register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "backward pre-hook": lambda net: net[1].register_full_backward_pre_hook(
        lambda _, g: (2 * g[0],)
    ),
    "global hook": lambda net: nn.modules.module.register_module_forward_hook(lambda *a: a[2] + 1),
    "new forward": lambda net: setattr(net[1], "forward", torch.tanh),
    "new layer": lambda net: net.insert(1, nn.Sigmoid()),
    "pruning": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    "weight norm": lambda net: parametrizations.weight_norm(net[2]),
    "another type": lambda net: net[2].double(),
    "autocast": lambda net: torch.autocast("cpu"),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_same_results_and_gradients(name):
    net, (x, grad) = mlp(4, (5, 6), 4), torch.randn(2, 7, 4)
    watcher = WATCHERS[name](net)
    with watcher if hasattr(watcher, "__enter__") else contextlib.nullcontext():
        expected = with_gradients(net, [x], grad)
        assert_same_bits(with_gradients(lambda x: run_mlp(net, x), [x], grad), expected)
