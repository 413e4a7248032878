import math

import pytest
import torch

import order_calib as oc
from tests.samples import (
    DESIGNS,
    FORMULAS,
    OPS,
    assert_close_by_row,
    assert_same_bits,
    label,
    plain_formula,
    with_gradients,
)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("formula", FORMULAS, ids=label)
@pytest.mark.parametrize("op", OPS)
def test_first_and_second_derivatives(backend, op, formula):
    def function(x, m):
        return op(x, m, **formula)

    assert torch.autograd.gradcheck(function, leaves((2, 4), (2, 4)), check_batched_grad=True)
    assert torch.autograd.gradcheck(function, leaves((2, 4), (4,)), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves((1, 4), (4,)))


@pytest.mark.parametrize("op", OPS)
def test_second_derivatives_when_m_depends_on_x(backend, op):
    def function(x):
        return op(x, x.sin() + 2)

    (x,) = leaves((2, 4))
    plain = torch.autograd.grad(function(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(function(x).sum(), x, create_graph=True), plain)
    assert torch.autograd.gradgradcheck(function, x)


def test_the_papers_one_sided_derivatives(backend):
    def first(third):
        x = torch.tensor([2, 1, third], dtype=torch.float64)
        return oc.order_preserving(x, torch.ones(3), gate="square", anchor="bottom")[0].item()

    h = 1e-7
    assert (first(1) - first(1 - h)) / h == pytest.approx(0, abs=1e-6)
    assert (first(1 + h) - first(1)) / h == pytest.approx(-2, abs=1e-6)

    # The stable order puts the third logit below the second, so autograd gives the left one.
    x, first_only = torch.tensor([2.0, 1, 1]), torch.tensor([1.0, 0, 0])
    _, grad, _ = with_gradients(
        oc.order_preserving, [x, torch.ones(3)], first_only, gate="square", anchor="bottom"
    )
    assert grad.tolist() == [2, -2, 0]


@pytest.mark.parametrize("width", DESIGNS)
def test_unit_slopes_have_the_identitys_gradient_at_ties(backend, width):
    def identity(x):
        values, indices = oc.sort(x)
        m = torch.cat([torch.ones_like(values[:, 1:]), values[:, :1]], -1)
        return oc.cumsum_unsort(values, indices, m)

    x, grad = torch.randint(-3, 3, (2, 3, width)).float()
    assert_same_bits(with_gradients(identity, [x], grad), (x, grad))


@pytest.mark.parametrize("formula", FORMULAS[::3], ids=label)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", DESIGNS)
def test_masks_act_as_absent_classes(backend, width, op, formula):
    x, m, grad = torch.randn(3, 2, width, dtype=torch.float64)
    kept = width // 2
    x[0, kept:] = x[1] = -math.inf
    grad[x.isinf()] = math.nan
    out, grad_x, grad_m = with_gradients(op, [x, m], grad, **formula)

    used = [*range(kept - 1), width - 1]
    expected = with_gradients(plain_formula, [x[0, :kept], m[0, used]], grad[0, :kept], **formula)
    torch.testing.assert_close((out[0, :kept], grad_x[0, :kept], grad_m[0, used]), expected)
    assert (out[x.isinf()] == -math.inf).all()
    assert (grad_x[x.isinf()] == 0).all()
    assert (grad_m[0, kept - 1 : -1] == 0).all()
    assert (grad_m[1] == 0).all()


def test_slopes_at_or_below_zero_have_no_gradient(backend):
    x, m = torch.tensor([4.0, 3, 2, 1]), torch.tensor([0.0, -1, 2, -5])
    _, _, grad_m = with_gradients(oc.order_preserving, [x, m], torch.ones(4))
    assert grad_m.tolist() == [0, 0, -1, 4]


@pytest.mark.parametrize("width", DESIGNS)
def test_a_large_finite_mask_does_not_amplify_rounding(backend, width):
    x, m, grad = torch.randn(3, 2, width)
    x[:, 0], grad[:, 0] = -1e9, 0
    _, _, grad_m = with_gradients(oc.order_preserving, [x, m.abs()], grad)
    assert (grad_m[:, -2] == 0).all()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", DESIGNS)
def test_either_gradient_alone(backend, width, op):
    x, m, grad = torch.randn(3, 3, width)
    _, grad_x, grad_m = with_gradients(op, [x, m], grad)
    assert_same_bits(with_gradients(lambda t: op(t, m), [x], grad)[1], grad_x)
    assert_same_bits(with_gradients(lambda t: op(x, t), [m], grad)[1], grad_m)


@pytest.mark.parametrize("anchor", ["top", "bottom"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("rows", "width"), [(9001, 5), (1100, 40), (150, 300), (9, 1500), (5, 5000)]
)
def test_a_shared_m_sums_its_gradient_repeatably(native, threads, rows, width, op, anchor):
    threads(3)
    x, grad = torch.randn(2, rows, width)
    m = torch.randn(width)
    actual = with_gradients(op, [x, m], grad, anchor=anchor)
    assert_same_bits(with_gradients(op, [x, m], grad, anchor=anchor), actual)
    expected = with_gradients(plain_formula, [x.double(), m.double()], grad, anchor=anchor)
    assert_close_by_row(actual[2], expected[2], 1e-5)


@pytest.mark.parametrize(("width", "size"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_backward_keeps_at_most_four_bytes_an_element(native, width, size):
    x, m = leaves((1, width), (1, width))
    out = oc.order_preserving(x, m)
    inputs = {x.data_ptr(), m.data_ptr()}
    extra = [t for t in out.grad_fn.saved_tensors if t.data_ptr() not in inputs]
    assert sum(t.untyped_storage().nbytes() for t in extra) == size * width
