"""Selecting a head, and writing the tail."""

import copy
import math

import pytest
import torch

import order_calib as oc
from order_calib.ops.map_head import map_head
from order_calib.ops.top import top
from order_calib.runtime import backends
from tests.samples import (
    DTYPES,
    assert_strict_order,
    assert_weak_order,
    hard_rows,
    module_gradients,
    shaken,
)

# How many times the reference's own error the kernels' may be.
ERROR_RATIO = 16


def largest(t):
    """Each row's largest finite magnitude."""
    return t.nan_to_num(0, 0, 0).abs().amax(-1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("width", "k"),
    [
        (1, 1),
        (2, 1),
        (17, 16),
        (100, 5),
        (300, 256),
        (300, 257),
        (2049, 1024),
        (16384, 32),
        (16385, 32),
        (9000, 700),
    ],
)
def test_top_is_the_start_of_a_stable_sort(backend, width, k, dtype):
    x = hard_rows(width, dtype)
    x = torch.cat([x, x[:1].masked_fill(torch.rand(width) < 0.01, math.nan), x[:1] - math.inf])
    assert torch.equal(top(x, k), x.sort(descending=True, stable=True).indices[:, :k])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "k"), [(2, 1), (21, 4), (2048, 1), (2049, 32), (4500, 300)])
def test_a_head_follows_the_reference(native, width, k, dtype):
    module = shaken(oc.nn.OrderInvariant(width, 4, head=k), 0.02)
    x = torch.randn(5, width)
    x[1] = x[1].round()
    x[2, ::2], x[3, 1::3], x[4, 2:] = -math.inf, -65504, -65504
    x, grad, wide = x.to(dtype), torch.randn(5, width), torch.promote_types(dtype, torch.float32)
    actual = module_gradients(module.to(wide), x, grad)
    with backends.use(backends.REFERENCE):
        exact = module_gradients(copy.deepcopy(module).double(), x.double(), grad)
        # A gradient may be a small sum of large terms, so the reference's own error sets the scale.
        # One run's can be small by luck, and other multiples of the gradient round in other ways.
        errors = [0] * len(exact)
        for factor in (1, 3, 5, 7):
            out, *grads = module_gradients(module, x.to(wide), grad.to(wide) * factor)
            for i, found in enumerate([out, *(each.double() / factor for each in grads)]):
                errors[i] = largest(found - exact[i]).clamp(min=errors[i])
    for ours, truth, error in zip(actual, exact, errors, strict=True):
        assert torch.equal(ours.isfinite(), truth.isfinite())
        # No wider type can show float64's own error.
        rounding = max(2 * torch.finfo(ours.dtype).eps, 1e-10) * largest(truth)
        assert (largest(ours - truth) <= ERROR_RATIO * error + rounding).all()


@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
@pytest.mark.parametrize("k", [1, 8])
def test_strict_in_the_head_and_weak_in_the_tail(backend, k, family):
    x = hard_rows(300, torch.float32)[:11]
    f = shaken(family(300, 4, head=k), 0.5)(x)
    assert_weak_order(x, f)
    head = x.topk(k + 1).indices
    assert_strict_order(x.gather(1, head), f.gather(1, head))


def test_the_tail_continues_from_the_heads_last_point(backend):
    x = torch.tensor([1.0, 5, 3, 3, -1e9, -math.inf])
    f = map_head(x, torch.tensor([0.5, 2]), top(x, 2), softplus=False, zero_top=False)
    assert f.tolist() == [0, 5, 4, 4, -1e9, -math.inf]


def test_tail_derivatives(backend):
    x, m = (torch.rand(2, n, dtype=torch.float64, requires_grad=True) for n in (7, 3))
    indices = top(x, 3)

    def function(x, m):
        return map_head(x, m, indices, softplus=True, zero_top=False)

    assert torch.autograd.gradcheck(function, (x, m), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, m))


def test_indices_out_of_range_stay_inside_the_row(native):
    x, indices = torch.randn(2, 5), torch.tensor([[0, 2**40], [-1, 1]])
    f = map_head(x, torch.ones(2, 2), indices, softplus=False, zero_top=False)
    assert f.isfinite().all()


def test_the_edges_gradient_cancels_before_it_is_rounded_to_a_half_type(backend):
    x = torch.linspace(1, 0, 1000).bfloat16().requires_grad_()
    oc.nn.OrderInvariant(1000, 2, head=2)(x).sum().backward()
    assert x.grad.tolist() == [1] * 1000
