"""The integrands that only the CPU has kernels for: three hidden layers, and wide tanh layers."""

import pytest
import torch

import order_calib as oc
from order_calib import backends
from tests.nn.test_monotonic import METHODS, Calling, assert_never_falls, tripled
from tests.ops.test_integrate import Integral
from tests.ops.test_sweep import assert_near
from tests.samples import DTYPES

NETWORKS = [
    ((7, 13, 4), "relu"),
    ((40, 41, 128), "relu"),
    ((1, 3, 11), "tanh"),
    ((128, 65), "tanh"),
]


@pytest.fixture(autouse=True)
def on_cpu_kernels(native):
    if not native.name.startswith("cpu"):
        pytest.skip("CUDA runs these in plain PyTorch")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("hidden", "activation"), NETWORKS, ids=str)
def test_integrals_follow_the_reference(hidden, activation, dtype):
    module, grad = Integral(hidden, 2, 8, activation).to(dtype), torch.randn(70)
    inputs = [torch.randn(shape, dtype=dtype) for shape in (70, 70, (70, 2))]
    actual = module.with_gradients(inputs, grad)
    assert "Integrate" in module(*inputs).grad_fn.name()
    with backends.use(backends.REFERENCE):
        expected = module.with_gradients(inputs, grad)
    assert_near(actual, expected, 1e-4 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_a_monotonic_network_follows_the_reference(method):
    module = Calling(oc.nn.Monotonic((9, 12, 7), context_features=2), method).double()
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in (70, (70, 2))]
    actual = module.with_gradients(*inputs)
    assert "Monotonic" in module.f(*inputs).grad_fn.name()
    with backends.use(backends.REFERENCE):
        assert_near(actual, module.with_gradients(*inputs), 1e-9)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_three_layers_never_fall(dtype):
    assert_never_falls(tripled((7, 7, 7), 3), dtype)


def test_second_derivatives_of_three_layers():
    module = Integral((3, 4, 2), 0, 24).double()
    limits = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda limits: module(*limits), limits)
