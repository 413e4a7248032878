"""A small call takes few steps, since those decide its time on a GPU. See docs/gpu.md."""

from unittest import mock

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends
from tests.ops.test_serving import calibrator

# PyTorch's operations that allocate, make a view, or only call others.
FREE = {
    *("alias", "as_strided", "contiguous", "detach", "expand", "linear", "matmul", "numpy_T"),
    *("empty", "empty_like", "empty_strided", "new_empty", "permute", "reshape", "slice", "t"),
    *("to", "transpose", "view", "_reshape_alias", "_unsafe_view", "resolve_conj"),
}


class Integral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.g = oc.nn.Integrand((50, 50), context_features=8)

    def forward(self, x, context):
        return oc.integrate(self.g, x, context=context)


ROWS, CONTEXTS = [(16, 100)], [(16,), (16, 8)]
CALLS = {
    "OrderInvariant": (lambda: oc.nn.OrderInvariant(100), ROWS, 2),
    "OrderPreserving": (lambda: oc.nn.OrderPreserving(100), ROWS, 2),
    "Temperature": (oc.nn.Temperature, ROWS, 3),
    "Diagonal": (oc.nn.Diagonal, ROWS, 5),
    "integrate": (Integral, CONTEXTS, 6),
    "Monotonic": (lambda: oc.nn.Monotonic((50, 50), context_features=8), CONTEXTS, 23),
    "Monotonic, no context": (lambda: oc.nn.Monotonic((50, 50)), CONTEXTS[:1], 3),
    "calibrator": (lambda: calibrator(100), ROWS, 2),
}


def computing_steps(event):
    if event.name.startswith("aten::") and event.name.removeprefix("aten::") not in FREE:
        return [event.name]
    return [name for child in event.cpu_children for name in computing_steps(child)]


@pytest.mark.parametrize("name", CALLS)
def test_both_passes_keep_to_their_steps(native, name):
    if native.device_type != "cpu":
        pytest.skip("a GPU also copies a rule's nodes")
    make, shapes, budget = CALLS[name]
    module, inputs = make(), [torch.randn(shape, requires_grad=True) for shape in shapes]
    sources = [*inputs, *(p for p in module.parameters() if p.requires_grad)]
    grad, launch = torch.randn_like(module(*inputs)), backends.Backend.launch
    with (
        mock.patch.object(
            backends.Backend, "launch", autospec=True, side_effect=launch
        ) as launched,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        torch.autograd.grad(module(*inputs), sources, grad)
    outermost = [event for event in profile.events() if event.cpu_parent is None]
    steps = [name for event in outermost for name in computing_steps(event)]
    assert launched.call_count >= 2
    assert launched.call_count + len(steps) <= budget, steps
