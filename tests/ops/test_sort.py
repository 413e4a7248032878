import math

import pytest
import torch

import order_calib as oc
from tests.samples import DESIGNS, DTYPES, WIDTHS, assert_same_bits, hard_rows, with_gradients


def assert_sorts_like_torch(x, dim=-1):
    values, indices = oc.sort(x, dim=dim)
    # On the CPU, where torch.sort is sure to tie the two zeros.
    expected = x.cpu().sort(dim=dim, descending=True, stable=True)
    assert torch.equal(indices.cpu(), expected.indices)
    assert_same_bits(values.cpu(), expected.values.to(torch.promote_types(x.dtype, torch.float32)))
    zeros = expected.values == 0
    assert torch.equal(values.cpu().signbit()[zeros], expected.values.signbit()[zeros])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_hard_rows(backend, width, dtype):
    assert_sorts_like_torch(hard_rows(width, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", DESIGNS)
def test_special_values(backend, width, dtype):
    info = torch.finfo(dtype)
    special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, info.max, info.min, 1.0]
    x = torch.tensor(special, dtype=dtype)[torch.randint(len(special), (5, width))]
    x[1:3] = torch.where(torch.rand(2, width) < 0.1, x[1:3], torch.randn(2, width).to(dtype))
    assert_sorts_like_torch(x)
    assert_sorts_like_torch(x.T.contiguous(), dim=0)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_every_half_value_is_read_and_written_exactly(native, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    assert_sorts_like_torch(x)

    # Every value, every midpoint between neighbours, and floats on both sides of each midpoint.
    exact = x.float().flatten()
    middle = exact[:-1] / 2 + exact[1:] / 2
    edges = torch.tensor([65519.9, 65520.0, 1e9, 3.4e38, 1e-30])
    grad = torch.cat([exact, middle, middle * (1 + 2**-23), middle * (1 - 2**-23), edges])
    grad = grad.view(-1, 2)
    _, rounded = with_gradients(lambda t: oc.sort(t)[0], [torch.zeros_like(grad).to(dtype)], grad)
    assert_same_bits(rounded, grad.to(dtype))


@pytest.mark.parametrize("width", DESIGNS)
def test_gradient_returns_to_each_class(backend, width):
    x, grad = torch.randn(3, width).round(), torch.randn(3, width)
    _, actual = with_gradients(lambda t: oc.sort(t)[0], [x], grad)
    assert torch.equal(actual.gather(-1, oc.sort(x)[1]), grad)


def test_first_and_second_derivatives(backend):
    x = torch.randn(2, 5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: oc.sort(t, dim=1)[0], x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda t: oc.sort(t, dim=1)[0] ** 2, x)


@pytest.mark.parametrize("function", [oc.sort, oc.reference.sort])
def test_the_result_has_the_names_of_torchs(backend, function):
    x = torch.randn(3, 7)
    found, expected = function(x), x.sort(descending=True)
    assert torch.equal(found.values, expected.values)
    assert torch.equal(found.indices, expected.indices)
