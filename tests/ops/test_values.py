"""What order_preserving and its two halves compute."""

import math

import pytest
import torch

import order_calib as oc
from tests.samples import (
    DESIGNS,
    DTYPES,
    FORMULAS,
    OPS,
    WIDTHS,
    assert_close_by_row,
    assert_same_bits,
    hard_rows,
    label,
    plain_formula,
    rows_for,
    with_gradients,
)

INF = math.inf


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("x", "m", "anchor", "expected"),
    [
        ([1, 4, 2], [2, 3, 10], "bottom", [10, 17, 13]),
        ([1, 4, 2], [2, 3, 10], "top", [3, 10, 6]),
        ([5, -INF, 5, 1], [9, 2, 7, 0], "top", [0, -INF, 0, -8]),
        ([5, -INF, 5, 1], [9, 2, 7, 0], "bottom", [8, -INF, 8, 0]),
        ([7], [3], "top", [3]),
        ([-INF, -INF], [1, -INF], "top", [-INF, -INF]),
        ([3e38, -3e38, 0], [2, 2, 0], "top", [0, -INF, -INF]),
    ],
)
def test_worked_examples(backend, op, x, m, anchor, expected):
    x, m, expected = (torch.tensor(v, dtype=torch.float32) for v in (x, m, expected))
    assert_same_bits(op(x, m, anchor=anchor), expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", WIDTHS)
def test_float64_matches_the_plain_formula(backend, op, width):
    x, m, grad = torch.randn(3, rows_for(width), width, dtype=torch.float64)
    for formula in FORMULAS if width in (5, 33, 257, 1025, 4097) else (FORMULAS[0], FORMULAS[-1]):
        actual = with_gradients(op, [x, m], grad, **formula)
        expected = with_gradients(plain_formula, [x, m], grad, **formula)
        for a, e in zip(actual, expected, strict=True):
            # Repair steps move a flat row's zeros by a few times 1e-308.
            assert_close_by_row(a, e, 1e-11)


@pytest.mark.parametrize("formula", FORMULAS, ids=label)
@pytest.mark.parametrize("width", [2, 10, 100, 1000, 20000])
def test_float32_errs_at_most_twice_as_much_as_eager(backend, width, formula):
    # Spread out, with slopes away from zero, so that no result needs a repair step.
    x = (torch.rand(4, width).argsort() + torch.rand(4, width) / 2) / width
    m = torch.rand(4, width) + 0.5
    m[:, -1] = 0
    exact = plain_formula(x.double(), m.double(), **formula)
    eager = (plain_formula(x.cpu(), m.cpu(), **formula) - exact.cpu()).abs().amax(-1)
    ours = (oc.order_preserving(x, m, **formula) - exact).abs().amax(-1).cpu()
    ulp = 2 ** exact.abs().amax(-1).log2().floor().cpu() * 2**-23
    assert (ours <= 2 * eager + 4 * ulp).all()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", WIDTHS)
def test_hard_rows_match_the_reference(native, op, width):
    x = hard_rows(width, torch.float32)
    m, grad = torch.randn(2, *x.shape)
    formula = FORMULAS[WIDTHS.index(width) % len(FORMULAS)]
    actual = with_gradients(op, [x, m], grad, **formula)
    expected = with_gradients(oc.reference.order_preserving, [x, m], grad, **formula)
    for a, e in zip(actual, expected, strict=True):
        assert_close_by_row(a, e, 1e-5)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("m_type", DTYPES, ids=str)
@pytest.mark.parametrize("x_type", DTYPES, ids=str)
def test_any_pair_of_float_types(backend, op, x_type, m_type):
    wide = torch.promote_types(x_type, torch.float32)
    for width in DESIGNS[::2]:
        x, m, grad = torch.randn(3, 3, width)
        x, m = x.to(x_type), m.to(m_type)
        out, grad_x, grad_m = with_gradients(op, [x, m], grad)
        expected = with_gradients(op, [x.to(wide), m.to(wide)], grad)
        assert_same_bits(out, expected[0])
        assert_same_bits(grad_x, expected[1].to(x_type))
        assert_same_bits(grad_m, expected[2].to(m_type))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_softplus_is_accurate_over_its_range(backend, dtype):
    z = torch.cat([torch.linspace(-80, 80, 1001), torch.tensor([0, 1e-20, 1e30])]).to(dtype)
    m = torch.stack([z, torch.zeros_like(z)], -1)
    x = torch.tensor([1.0, 0.0], dtype=dtype).expand_as(m)
    out, _, grad_m = with_gradients(oc.order_preserving, [x, m], x - 1, activation="softplus")
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    exact = torch.logaddexp(z.double(), torch.zeros_like(z).double())
    torch.testing.assert_close(-out[:, 1].double(), exact, **tolerance)
    torch.testing.assert_close(grad_m[:, 0].double(), z.double().sigmoid(), **tolerance)


@pytest.mark.parametrize("anchor", ["top", "bottom"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", DESIGNS)
@pytest.mark.parametrize("poison", [math.nan, INF])
def test_a_spoiled_row_leaves_the_others_alone(backend, poison, width, op, anchor):
    x, m, grad = torch.randn(3, 4, width)
    clean = with_gradients(op, [x, m], grad, anchor=anchor)
    x[1, width // 2] = m[2, width // 3] = poison
    out, grad_x, grad_m = with_gradients(op, [x, m], grad, anchor=anchor)
    assert out[1:3].isnan().all()
    assert grad_x[1:3].isnan().all()
    assert (grad_m[1:3] == 0).all()
    for actual, expected in zip((out, grad_x, grad_m), clean, strict=True):
        assert_same_bits(actual[::3], expected[::3])


@pytest.mark.parametrize("width", DESIGNS)
def test_gaps_saturate(backend, width):
    x = torch.full((width,), 3e38)
    x[0] = -3e38
    m = torch.full((width,), 0.5)
    m[-1] = 0
    for gate in ["abs", "square"]:
        out, *grads = with_gradients(oc.order_preserving, [x, m], torch.ones(width), gate=gate)
        assert out[0] == torch.finfo(torch.float32).min / 2
        assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("op", OPS)
def test_a_callable_gate(op):
    x, m, grad = torch.randn(3, 4, 9, dtype=torch.float64)
    x[:, 0] = -INF
    actual = with_gradients(op, [x, m], grad, gate=lambda gap: gap**2)
    torch.testing.assert_close(actual, with_gradients(op, [x, m], grad, gate="square"))


@pytest.mark.parametrize("width", DESIGNS)
@pytest.mark.parametrize("index", [-1, "width", 2**32, -(2**63)])
def test_an_index_out_of_range_spoils_its_row(backend, width, index):
    x, m, grad = torch.randn(3, 3, width)
    values, indices = oc.sort(x)
    clean = oc.cumsum_unsort(values, indices, m)
    indices[1, 2] = width if index == "width" else index
    out, grad_values = with_gradients(lambda v: oc.cumsum_unsort(v, indices, m), [values], grad)
    assert out[1].isnan().all()
    assert grad_values[1].isnan().all()
    assert_same_bits(out[::2], clean[::2])


@pytest.mark.parametrize("width", DESIGNS)
def test_classes_that_the_indices_leave_out_are_nan(backend, width):
    values, m = torch.randn(2, 2, width)
    out = oc.cumsum_unsort(values, torch.zeros(2, width, dtype=torch.int64), m)
    assert out[:, 1:].isnan().all()
