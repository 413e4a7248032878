"""What every calibration module promises."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import order_calib as oc
from order_calib.runtime import backends
from tests.samples import (
    DTYPES,
    MODULES,
    assert_same_bits,
    assert_strict_order,
    assert_weak_order,
    hard_rows,
    module_gradients,
    shaken,
)


@pytest.fixture(params=MODULES)
def make(request):
    return MODULES[request.param]


def test_a_new_module_is_the_identity_with_its_gradient(backend, make):
    x, grad = 5 * torch.randn(2, 6, 12)
    x[0], x[1, :2], x[2, 3], x[3, 0] = x[0].round(), x[1].max(), -1e9, -65504
    grad[x <= -65504] = 0
    torch.testing.assert_close(
        module_gradients(make(12), x, grad)[:2], (x, grad), atol=2e-5, rtol=1e-5
    )


def test_every_parameter_learns_from_the_first_steps(make):
    module, x, labels = make(12), 3 * torch.randn(50, 12), torch.randint(12, (50,))
    before = [p.clone() for p in module.parameters()]
    optimiser = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(x), labels).backward()
        optimiser.step()
    assert not any(map(torch.equal, before, module.parameters()))


@pytest.mark.parametrize("mask", [-65504, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("kept", [1, 2, 9])
def test_every_mask_acts_as_minus_infinity(backend, make, mask, kept):
    module, x = shaken(make(12), 0.1), torch.randn(4, 12)
    masked = torch.rand(4, 12).argsort() >= kept
    grad = torch.randn(4, 12).masked_fill(masked, 0)
    out, *grads = module_gradients(module, x.masked_fill(masked, mask), grad)
    expected, *expected_grads = module_gradients(module, x.masked_fill(masked, -math.inf), grad)
    assert_same_bits((out[~masked], grads), (expected[~masked], expected_grads))
    assert out.isfinite().all() and all(g.isfinite().all() for g in grads)
    assert (expected[masked] == -math.inf).all()
    assert not out.double().softmax(-1)[masked].any()


def test_masks_get_no_probability_under_vanishing_slopes(backend, make):
    module = make(12)
    for name, parameter in module.named_parameters():
        parameter.data.fill_(60 if name == "log_temperature" else -60 if "bias" in name else 0)
    x = torch.randn(12).index_fill(0, torch.tensor(3), -65504)
    assert module(x).softmax(-1)[3] == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_row_leaves_the_others_alone(backend, make, value):
    module, x = shaken(make(12), 0.1), torch.randn(3, 12)
    clean = module(x)
    x[1, : None if value < 0 else 1] = value
    out = module(x)
    assert_same_bits(out[::2], clean[::2])
    assert (out[1] == value).all() if value < 0 else out[1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_order_in_any_type_of_module(backend, make, dtype):
    module, x = shaken(make(40)).to(dtype), hard_rows(40, dtype)[:11]
    f = module(x)
    assert f.dtype == torch.promote_types(dtype, torch.float32)
    is_strict = getattr(module, "head", 0) is None
    (assert_strict_order if is_strict else assert_weak_order)(x, f)


def test_any_dim(backend, make):
    last, first = shaken(make(12), 0.1), make(12, dim=1)
    first.load_state_dict(last.state_dict())
    x = torch.randn(2, 12, 3, 5)
    assert first(x).is_contiguous()
    torch.testing.assert_close(first(x), last(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize("shape", [(0, 12), (12,), (3, 1)], ids=str)
def test_small_shapes(backend, make, shape):
    x = torch.randn(shape)
    torch.testing.assert_close(module_gradients(make(shape[-1]), x, x)[:2], (x, x))


def test_order_invariant_commutes_with_permutations():
    module, x, order = shaken(oc.nn.OrderInvariant(12)), torch.randn(5, 12), torch.randperm(12)
    assert_same_bits(module(x[:, order]), module(x)[:, order])


@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
def test_a_heads_network_does_not_depend_on_the_width(family):
    sizes = [[p.shape for p in family(n, head=32).parameters()] for n in (100, 262144)]
    assert sizes[0] == sizes[1]


def test_training_with_the_kernels_follows_the_reference(native, make):
    def train(backend):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(5, 12), make(12)).double()
        x, labels = torch.randn(40, 5, dtype=torch.float64), torch.randint(12, (40,))
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        with backends.use(backend):
            for _ in range(10):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), labels).backward()
                optimiser.step()
        return model.state_dict()

    torch.testing.assert_close(train(native), train(backends.REFERENCE), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: oc.nn.OrderInvariant(5)(torch.zeros(2, 4)),
            ValueError,
            r"5 classes: x is \(2, 4\)",
        ),
        (lambda: oc.nn.OrderInvariant(0), ValueError, "num_classes"),
        (lambda: oc.nn.OrderPreserving(5000, head=1025), ValueError, "head must be from 1 to 1024"),
        (lambda: oc.nn.OrderPreserving(5, (3, 0)), ValueError, "hidden width"),
        (lambda: oc.nn.Diagonal(bounds=(1, 1)), ValueError, "bounds"),
        (lambda: oc.nn.Temperature(temperature=0), ValueError, "positive"),
        (lambda: oc.nn.Temperature()(torch.arange(3)), TypeError, "int64"),
        (lambda: oc.nn.Diagonal()(torch.zeros(3, device="meta")), ValueError, "same device"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_head_may_be_given_in_numpy_integers():
    x = torch.randn(2, 6)
    torch.testing.assert_close(oc.nn.OrderPreserving(np.int64(6), head=np.int64(2))(x), x)
