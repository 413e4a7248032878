"""The ops on either side of a module's network, against their twins."""

import math

import pytest
import torch

import order_calib as oc
from order_calib.ops.features import features
from order_calib.ops.map_head import map_head
from order_calib.ops.map_rows import map_rows
from order_calib.runtime import backends
from tests.samples import (
    DESIGNS,
    DTYPES,
    assert_close_by_row,
    assert_same_bits,
    assert_strict_order,
    hard_rows,
    module_gradients,
    shaken,
    with_gradients,
)

WIDTHS = [1, 2, 10, 16, 17, *DESIGNS]
FLAGS = [(True, False), (False, True), (True, True), (False, False)]


def module_rows(width, dtype):
    """Hard rows, and rows with every kind of mask, with ties above them and at the top."""
    x = (2 * torch.randn(6, width)).round()
    some = torch.rand(6, width) < 0.4
    x[0] = x[0].masked_fill(some[0], -65504)
    x[1] = x[1].masked_fill(some[1], -1e9).masked_fill(some[2], -math.inf)
    x[2], x[3] = -65504, -math.inf
    x[4] = x[4].clamp(max=0).masked_fill(some[4], -65504)
    x[5] = x[5].masked_fill(some[5], min(1e5, torch.finfo(dtype).max))
    return torch.cat([hard_rows(width, dtype), x.to(dtype)])


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def assert_follows_twin(function, inputs, grad):
    actual = with_gradients(function, inputs, grad)
    with backends.use(backends.REFERENCE):
        expected = with_gradients(function, inputs, grad)
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == e.dtype
        # A finite mask would set the scale of its whole row.
        masks = e <= -65504
        torch.testing.assert_close(a[masks], e[masks], rtol=1e-4, atol=0)
        a, e = (t.masked_fill(masks, 0).double() for t in (a, e))
        tolerance = {torch.float64: 1e-11, torch.float32: 2e-5}.get(inputs[0].dtype, 2e-2)
        # Repair steps and denormals are no error.
        assert_close_by_row(a.where(e.abs() > 1e-30, e + a * 1e-30), e, tolerance)
    return actual


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("seen", ["by class", "sorted", "head"])
def test_features(native, seen, width, dtype):
    ranks = {"by class": 0, "sorted": width, "head": min(width - 1, 7)}[seen]
    x = module_rows(width, dtype)
    x[0, 0], x[1, -1] = math.nan, math.inf
    grad = torch.randn(len(x), ranks or width)
    out, _ = assert_follows_twin(lambda x: features(x, ranks)[1], [x], grad)
    with backends.use(backends.REFERENCE):
        assert_same_bits(out, features(x, ranks)[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("softplus", "zero_top"), FLAGS)
def test_whole_rows(native, softplus, zero_top, width, dtype):
    def mapped(x, m, order=None):
        return map_rows(x, m, order, softplus=softplus, zero_top=zero_top)

    x = module_rows(width, dtype)
    m, grad = torch.randn(2, *x.shape, dtype=wide(dtype))
    m[:, -1] = math.nan
    results = assert_follows_twin(mapped, [x, m], grad)
    assert_same_bits(with_gradients(mapped, [x, m], grad, order=features(x, width)[2]), results)
    assert_strict_order(x[:11], results[0][:11])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "k"), [(2, 1), (10, 4), (300, 32), (300, 200), (5000, 1024)])
@pytest.mark.parametrize(("softplus", "zero_top"), FLAGS[:2])
def test_heads(native, softplus, zero_top, width, k, dtype):
    def mapped(x, m):
        return map_head(x, m, features(x.detach(), k)[2], softplus=softplus, zero_top=zero_top)

    x = module_rows(width, dtype)
    m = torch.rand(len(x), k, dtype=wide(dtype)) + 0.1
    assert_follows_twin(mapped, [x, m], torch.randn(x.shape))


@pytest.mark.parametrize("width", DESIGNS)
def test_a_result_that_overflows_stays_finite(backend, width):
    x = torch.arange(width, 0, -1.0)[None] * 1000
    out = map_rows(x, torch.full_like(x, 2e35), softplus=False, zero_top=False)
    assert out[0, 1].item() == pytest.approx(-2e38) and out.isfinite().all()
    assert (out[0, 2:] < out[0, 1]).all()


@pytest.mark.parametrize("head", [None, 3])
@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
class TestAModule:
    def test_is_one_native_call_each_way_or_two_with_a_head(
        self, native, monkeypatch, family, head
    ):
        calls, launch = [], backends.Backend.launch

        def counted(*args, **fields):
            calls.append("grad" in fields)
            launch(*args, **fields)

        monkeypatch.setattr(backends.Backend, "launch", counted)
        module_gradients(family(9, 10, head=head), *torch.randn(2, 5, 9))
        assert calls == ([False, False, True, True] if head else [False, True])

    def test_agrees_with_its_slopes(self, backend, family, head):
        module, x = shaken(family(9, 4, head=head), 0.1), module_rows(9, torch.float32)[:16]
        torch.testing.assert_close(module(x), oc.nn.sorted_map.SortedMap.map(module, x))

    def test_leaves_the_callers_gradient_alone(self, native, family, head):
        module, x = shaken(family(9, 4, head=head)), torch.randn(5, 9, requires_grad=True)
        grad = torch.randn(5, 9)
        out, given = module(x) + x, grad.clone()
        first, second = (torch.autograd.grad(out, x, grad, retain_graph=True) for _ in range(2))
        assert_same_bits((first, grad), (second, given))

    def test_has_second_derivatives(self, native, family, head):
        module = shaken(family(5, 3, head=head)).double()
        x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(module, [x], check_batched_grad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(module, [x], fast_mode=True)

    def test_refuses_slopes_of_another_shape(self, native, family, head):
        module = family(9, 4, head=head)
        module.net.register_forward_hook(lambda _, __, m: m[:, :2])
        with pytest.raises(RuntimeError, match="size"):
            module(torch.randn(5, 9))
