"""Integrands of three hidden layers, which only the CPU has kernels for."""

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends
from tests.nn.test_monotonic import METHODS, Calling, assert_never_falls, tripled
from tests.ops.test_integrate import Integral
from tests.ops.test_sweep import assert_near
from tests.samples import DTYPES, last_step

# The first is multiplied, and the others are swept up to their third layer.
HIDDEN = [(7, 13, 4), (40, 41, 128), (50, 113, 1), (24, 50, 37)]


@pytest.fixture(autouse=True)
def on_cpu_kernels(native):
    if not native.name.startswith("cpu"):
        pytest.skip("CUDA runs these in plain PyTorch")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("hidden", HIDDEN, ids=str)
def test_integrals_follow_the_reference(hidden, dtype):
    module, grad = Integral(hidden, 2, 70, "relu").to(dtype), torch.randn(70)
    inputs = [torch.randn(shape, dtype=dtype) for shape in (70, 70, (70, 2))]
    actual = module.with_gradients(inputs, grad)
    assert "Integrate" in last_step(module(*inputs))
    with backends.use(backends.REFERENCE):
        expected = module.with_gradients(inputs, grad)
    assert_near(actual, expected, 1e-4 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("hidden", HIDDEN[::3], ids=str)
def test_a_monotonic_network_follows_the_reference(hidden, method):
    module = Calling(oc.nn.Monotonic(hidden, context_features=2), method).double()
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in (70, (70, 2))]
    actual = module.with_gradients(*inputs)
    assert "Monotonic" in last_step(module.f(*inputs))
    with backends.use(backends.REFERENCE):
        assert_near(actual, module.with_gradients(*inputs), 1e-9)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("hidden", HIDDEN[::3], ids=str)
def test_three_layers_never_fall(hidden, dtype):
    assert_never_falls(tripled(hidden, 3), dtype)


def test_a_backward_pass_can_be_differentiated():
    g, x = (
        oc.nn.Integrand((3, 4, 2)).double(),
        torch.randn(5, dtype=torch.float64, requires_grad=True),
    )
    (slope,) = torch.autograd.grad(oc.integrate(g, x).sum(), x, create_graph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [x, *g.parameters()]) for y in (slope, g(x)))
    )
