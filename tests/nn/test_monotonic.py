import math

import pytest
import torch

import order_calib as oc


def test_umnns_weights_give_umnns_results():
    umnn = pytest.importorskip("UMNN")
    theirs, ours = (
        umnn.MonotonicNN(3, [20, 20], nb_steps=50),
        oc.nn.Monotonic((20, 20), context_features=2),
    )
    ours.load_state_dict(theirs.state_dict())
    x, context = 3 * torch.randn(50, 1), torch.randn(50, 2)
    torch.testing.assert_close(
        ours(x[:, 0], context), theirs(x, context)[:, 0], atol=1e-5, rtol=1e-5
    )


def test_the_derivative_is_the_gradient(backend):
    f, x, context = (
        oc.nn.Monotonic(8, context_features=2),
        torch.randn(9, requires_grad=True),
        torch.randn(9, 2),
    )
    torch.testing.assert_close(
        f.derivative(x, context), torch.autograd.grad(f(x, context).sum(), x)[0]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("seed", range(3))
def test_the_inverse_has_no_fixed_range(seed, activation, dtype):
    torch.manual_seed(seed)
    f = oc.nn.Monotonic((8, 8), context_features=1, activation=activation).to(dtype)
    x = torch.tensor([-1e6, -300, -1, -1e-9, 0, 1e-3, 2, 500, 1e9], dtype=dtype)
    context = torch.randn(9, 1, dtype=dtype)
    y, tolerance = f(x, context), 200 * torch.finfo(dtype).eps
    torch.testing.assert_close(f(f.inverse(y, context), context), y, rtol=tolerance, atol=tolerance)


def test_the_inverse_is_nan_where_there_is_none():
    f = oc.nn.Monotonic(4)
    f.integrand.net[-1].weight.data.zero_()
    f.integrand.net[-1].bias.data.fill_(-60)
    y = torch.tensor([1e30, math.inf, math.nan, 0, 1], requires_grad=True)
    x = f.inverse(y)
    assert x.isnan().tolist() == [True, True, True, False, False]
    x[3:].sum().backward()
    assert y.grad[:3].tolist() == [0, 0, 0]


def test_the_inverse_has_first_and_second_derivatives():
    f = oc.nn.Monotonic(3, context_features=1, activation="tanh").double()
    y, context = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (2, (2, 1)))
    assert torch.autograd.gradcheck(f.inverse, (y, context))
    assert torch.autograd.gradgradcheck(f.inverse, (y, context))
    # A round trip does not depend on the parameters.
    grads = torch.autograd.grad(f(f.inverse(y, context), context).sum(), list(f.parameters()))
    assert max(grad.abs().max() for grad in grads) < 1e-9
