"""The promise that gives the library its name."""

import pytest
import torch

import order_calib as oc
from tests.samples import (
    DESIGNS,
    DTYPES,
    FORMULAS,
    OPS,
    WIDTHS,
    adjacent_floats,
    assert_strict_order,
    hard_rows,
    plain_formula,
)


def hard_slopes(shape, dtype):
    """Slopes of both signs, from those that vanish to those that swamp their neighbours."""
    scale = 10.0 ** torch.randint(-38, 12, shape).double()
    return [
        torch.randn(shape).to(dtype),
        (torch.randn(shape) * scale).to(dtype),
        torch.zeros(shape[-1], dtype=dtype),
        torch.cat([torch.full((shape[-1] - 1,), 1e-30), torch.tensor([1e6])]).to(dtype),
    ]


@pytest.mark.quick(width=[width for width in WIDTHS if width < 4096])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_strict_order(backend, width, dtype):
    x = hard_rows(width, dtype)
    for i, m in enumerate(hard_slopes(x.shape, torch.promote_types(dtype, torch.float32))):
        case = WIDTHS.index(width) + 3 * i + DTYPES.index(dtype)
        assert_strict_order(x, OPS[i % 2](x, m, **FORMULAS[case % len(FORMULAS)]))


@pytest.mark.parametrize("width", [5, 40, 300, 1024, 1025])
def test_strict_order_when_classes_are_not_last(backend, width):
    x = hard_rows(width, torch.float32)
    for m in hard_slopes(x.shape, torch.float32):
        f = oc.order_preserving(x.T.contiguous(), m.expand_as(x).T.contiguous(), dim=0)
        assert_strict_order(x, f.T)


def test_the_plain_formula_would_fail_these_tests():
    x = adjacent_floats((1, 100), torch.float32)
    with pytest.raises(AssertionError):
        assert_strict_order(
            x, plain_formula(x, torch.full((100,), 1e-3).index_fill(0, torch.tensor(99), 5))
        )


@pytest.mark.parametrize("anchor", ["top", "bottom"])
@pytest.mark.parametrize("width", DESIGNS)
def test_repair_takes_the_fewest_steps_away_from_the_anchor(backend, width, anchor):
    x = torch.randperm(width).div(2, rounding_mode="floor").float()
    m = torch.zeros(width)
    m[-1] = 1.5
    steps = x - x.max() if anchor == "top" else x
    assert torch.equal(oc.order_preserving(x, m, anchor=anchor), 1.5 + steps * 2**-23)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("width", DESIGNS)
def test_order_survives_flushing_denormals(backend, width, dtype):
    tiny = torch.finfo(dtype).smallest_normal
    # The second row is normal, but its gaps are not.
    x = torch.stack([torch.randn(width, dtype=dtype), adjacent_floats((width,), dtype) * tiny])
    torch.set_flush_denormal(True)
    try:
        f = oc.order_preserving(x, torch.zeros(width))
        assert_strict_order(x, f)
    finally:
        torch.set_flush_denormal(False)
    assert ((f == 0) | (f.abs() >= tiny)).all()


def test_float64_slopes_beyond_float32_stay_finite(backend):
    x = torch.tensor([0.0, 1e-30, 0.0])
    assert_strict_order(
        x, oc.order_preserving(x, torch.tensor([1e300, 1e300, 0], dtype=torch.float64))
    )


def test_a_large_finite_mask_does_not_round_the_rest_away(backend):
    x = torch.tensor([0.25, -1e9, 0.125, 0.0])
    assert torch.equal(oc.order_preserving(x, torch.tensor([1, 1, 1, 0.25])), x)
