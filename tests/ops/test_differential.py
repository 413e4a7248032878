"""Random shapes, strides, types, special values and thread counts, against the float64 reference.

--cases sets the count. A failure names its seed.
"""

import math
import random

import torch

import order_calib as oc
from order_calib.runtime import backends
from tests.samples import (
    DTYPES,
    FORMULAS,
    OPS,
    WIDTHS,
    assert_close_by_row,
    assert_strict_order,
    assert_weak_order,
    module_gradients,
    shaken,
    with_gradients,
)


def random_layout(rng, t):
    """The same values, with the axes stored in any order, and perhaps with gaps."""
    if rng.random() < 0.5:
        return t
    axes, step = rng.sample(range(t.ndim), t.ndim), rng.choice([1, 1, 2])
    room = t.new_full(
        [t.shape[axis] * (step if axis == axes[-1] else 1) for axis in axes], math.nan
    )
    return room[..., ::step].permute([axes.index(axis) for axis in range(t.ndim)]).copy_(t)


def random_logits(rng):
    width = max(
        1, rng.choice([w for w in WIDTHS if w < 10000]) + rng.choice([0, 0, -1, rng.randrange(40)])
    )
    room = max(1, rng.choice([3000, 3000, 40000]) // width)
    outer = rng.randint(1, room)
    shape, dim = rng.choice(
        [((outer, width), 1), ((width, outer), 0), ((room // outer, width, outer), 1)]
    )
    x = torch.randn(shape) * rng.choice([1e-3, 1, 30]) + rng.choice([0, 0, -100])
    x = rng.choice([x, x, x.round(), x.sort(dim).values])
    for value, share in [
        (-math.inf, 0.3),
        (0.0, 0.2),
        (-0.0, 0.2),
        (math.nan, 0.2 / width),
        (math.inf, 0.2 / width),
    ]:
        if rng.random() < 0.15:
            x = x.masked_fill(torch.rand(shape) < share, value)
    return random_layout(rng, x.to(rng.choice([torch.float32, *DTYPES]))), dim


def clean_rows(x, dim, *tensors):
    kept = (x < math.inf).all(dim)
    return [t.movedim(dim, -1)[kept] for t in (x, *tensors)]


def compare(actual, expected, tolerance):
    """Gradients are sums of terms of both signs, so the largest sets the scale."""
    for a, e in zip(actual, expected, strict=True):
        finite = e.abs().nan_to_num(0, 0, 0).max() < torch.finfo(a.dtype).max
        if finite:
            one = e.new_ones(1)
            allowed = max(tolerance, torch.finfo(a.dtype).eps)
            assert_close_by_row(
                torch.cat([a.flatten().double(), one]), torch.cat([e.flatten(), one]), allowed
            )


def check_op(rng, x, dim, grad, tolerance):
    shape = [n if axis == dim or rng.random() < 0.7 else 1 for axis, n in enumerate(x.shape)]
    m = random_layout(rng, torch.randn(shape).to(rng.choice([x.dtype, torch.float32])))
    op, options = rng.choice(OPS), {"dim": dim, **rng.choice(FORMULAS)}
    actual = with_gradients(op, [x, m], grad, **options)
    with backends.use(backends.REFERENCE):
        expected = with_gradients(op, [x.double(), m.double()], grad, **options)
    # The repair may move a result by one step for each class.
    compare(actual[:1], expected[:1], tolerance + x.shape[dim] * torch.finfo(actual[0].dtype).eps)
    compare(actual[1:], expected[1:], tolerance)
    assert_strict_order(*clean_rows(x, dim, actual[0]))


def check_module(rng, x, dim, grad, tolerance):
    width = x.shape[dim]
    if rng.random() < 0.5:
        module = oc.nn.OrderInvariant(width, 2, dim=dim, head=rng.randint(1, min(width, 70)))
        module.net[-1].bias.data.normal_()
    else:
        module = shaken(
            oc.nn.Diagonal(
                rng.randint(1, 9), dim=dim, panels=rng.randint(1, 200), activation="tanh"
            ),
            0.1,
        )
    (clean,) = clean_rows(x, dim)
    actual = module_gradients(module.double(), x, grad)
    with backends.use(backends.REFERENCE):
        expected = module_gradients(module, x.double(), grad)
    # A row with NaN spoils the parameters' gradients, in no promised way.
    count = None if clean.numel() == x.numel() else 1
    compare(actual[:count], expected[:count], 10 * tolerance)
    assert_weak_order(*clean_rows(x, dim, actual[0]))


def test_random_cases(native, threads, pytestconfig):
    for seed in range(pytestconfig.getoption("--cases")):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        threads(rng.randint(1, 4))
        x, dim = random_logits(rng)
        grad = random_layout(rng, torch.randn(x.shape, dtype=torch.float32))
        try:
            rng.choice([check_op, check_op, check_module])(
                rng, x, dim, grad, 1e-10 if x.dtype == torch.float64 else 2e-5
            )
        except AssertionError as error:
            raise AssertionError(f"Seed {seed}, {x.dtype}, {tuple(x.shape)}: {error}") from error
