"""ReLU networks that are wide enough for the kernels to sweep them. See csrc/core/sweep.h."""

import copy
import math

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends
from tests.nn.test_monotonic import METHODS, Calling
from tests.ops.test_integrate import Integral
from tests.samples import DTYPES, assert_same_bits, last_step

# Whole and broken vectors, strips and warps, and layers too wide for the dense CUDA kernel.
HIDDEN = [(32, 40), (50, 50), (64, 65), (97, 33), (24, 113), (128, 128), (65,), (128,), (70, 1)]


def integrals(hidden, steps=50):
    return Integral(hidden, 2, steps, "relu")


def monotonic(hidden, method, features=2):
    return Calling(oc.nn.Monotonic(hidden, context_features=features), method)


def assert_near(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        assert (a - e).norm() <= tolerance * e.norm()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("steps", [50, 64, 150])
@pytest.mark.parametrize("hidden", HIDDEN, ids=str)
def test_integrals_follow_the_reference(native, hidden, steps, dtype):
    module, grad = integrals(hidden, steps).to(dtype), torch.randn(11)
    inputs = [3 * torch.randn(shape, dtype=dtype) for shape in (11, 11, (11, 2))]
    inputs[1][:3], inputs[0][3] = 0, inputs[1][3]
    actual = module.with_gradients(inputs, grad)
    assert "Integrate" in last_step(module(*inputs))
    with backends.use(backends.REFERENCE):
        expected = module.with_gradients(inputs, grad)
    assert_near(actual, expected, 1e-4 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("hidden", HIDDEN[1:7:2] + HIDDEN[6:7], ids=str)
def test_a_monotonic_network_follows_the_reference(native, hidden, method):
    module = monotonic(hidden, method).double()
    x = torch.cat([3 * torch.randn(9), torch.tensor([0, 40, -900, 3e4])]).double()
    context = torch.randn(len(x), 2, dtype=torch.float64)
    actual = module.with_gradients(x, context)
    assert "Monotonic" in last_step(module.f(x, context))
    with backends.use(backends.REFERENCE):
        assert_near(actual, module.with_gradients(x, context), 1e-9)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_gradients(native, method):
    module = (monotonic((33, 40), method) if method else integrals((33, 40))).double()
    names, values = zip(*module.named_parameters(), strict=True)
    x = torch.tensor([-2.7, 0.4], dtype=torch.float64)
    # Leibniz's rule differentiates the integral, and not its quadrature.
    limits = (x.requires_grad_(),) if method else (x, x.flip(0))
    inputs = *limits, torch.randn(2, 2, dtype=torch.float64, requires_grad=True)

    def function(*tensors):
        state = dict(zip(names, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(module, state, tensors[: len(inputs)])

    assert torch.autograd.gradcheck(function, (*inputs, *values), fast_mode=True)


@pytest.mark.parametrize("reach", [300, 5000])
@pytest.mark.parametrize("hidden", [(50, 50), (100, 100)], ids=str)
def test_far_limits_agree_with_float64(native, hidden, reach):
    f = oc.nn.Monotonic(hidden)
    x = reach * torch.tensor([-1, -0.7, 0.6, 1])
    calls = [
        lambda f, x: f(x),
        lambda f, x: oc.integrate(f.integrand, x),
        lambda f, x: oc.integrate(f.integrand, x, -x),
    ]
    for call in calls:
        with backends.use(backends.REFERENCE):
            exact = call(copy.deepcopy(f).double(), x.double())
        torch.testing.assert_close(call(f, x).double(), exact, rtol=1e-4, atol=0)


def test_a_unit_that_is_on_for_a_moment_keeps_its_small_gradient(native):
    module = integrals((50, 50))
    first = module.g.net[0]
    first.weight.data[:2] = torch.tensor([[-1.0, 0, 0], [1.0, 0, 0]])
    first.bias.data[:2] = torch.tensor([1.5, -998.5])
    module.g.net[-1].weight.data.abs_()
    inputs = [torch.tensor([1000.0]), torch.zeros(1), torch.zeros(1, 2)]
    actual = module.with_gradients(inputs, torch.ones(1))[4]
    with backends.use(backends.REFERENCE):
        expected = module.double().with_gradients([t.double() for t in inputs], torch.ones(1))[4]
    torch.testing.assert_close(actual[:2].double(), expected[:2], rtol=1e-4, atol=0)


def test_units_that_are_zero_at_a_limit_or_everywhere(native):
    module = Integral((50, 50), 0, 50, "relu").double()
    module.g.net[0].bias.data.zero_()
    module.g.net[0].weight.data[::7] = 0
    inputs = [torch.tensor(values).double() for values in ([2, -3, 0, 0], [0, 0, 1, 0])]
    actual = module.with_gradients(inputs, torch.ones(4))
    with backends.use(backends.REFERENCE):
        torch.testing.assert_close(actual, module.with_gradients(inputs, torch.ones(4)))


@pytest.mark.parametrize("wanted", range(3))
def test_frozen_parameters(native, wanted):
    module, inputs = integrals((50, 50)), [torch.randn(s) for s in (6, 6, (6, 2))]
    expected = module.with_gradients(inputs, torch.ones(6))[1 + wanted]
    inputs[wanted].requires_grad_()
    module.requires_grad_(False)(*inputs).sum().backward()
    torch.testing.assert_close(inputs[wanted].grad, expected)


def test_nan_stays_in_its_element(native):
    f = oc.nn.Monotonic((50, 50), context_features=1)
    x, context = torch.tensor([1, math.nan, 1, 1]), torch.tensor([[0], [0], [math.nan], [1]])
    for call in (f, f.inverse, lambda x, c: oc.integrate(f.integrand, x, context=c)):
        out = call(x.requires_grad_(), context)
        assert out.isnan().tolist() == [False, True, True, False]
        assert torch.autograd.grad(out.sum(), x)[0][[0, 3]].isfinite().all()


def test_many_elements_repeat_and_do_not_depend_on_their_batch(native, threads):
    threads(3)
    module, x = monotonic((33, 40), "with_derivative", 0), 3 * torch.randn(400)
    actual = module.with_gradients(x)
    assert_same_bits(module.with_gradients(x), actual)
    assert_same_bits(module(x[-7:]).detach(), actual[0][:, -7:])
    with backends.use(backends.REFERENCE):
        assert_near(actual, module.double().with_gradients(x.double()), 1e-4)
