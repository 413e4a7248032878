"""The CPU's kernels for one width give the bits of the general ones, which small batches take."""

import functools
import math

import pytest
import torch

import order_calib as oc
from order_calib.ops.features import features
from order_calib.ops.map_rows import map_rows
from tests.samples import assert_same_bits, hard_rows, with_gradients

TILE = 16


def module(x, m, *, presorted, **flags):
    x, seen, order = features(x, x.shape[-1] if presorted else 0)
    return map_rows(x, m + seen / 8, order, **flags)


CALLS = {
    "plain": oc.order_preserving,
    "softplus": functools.partial(oc.order_preserving, activation="softplus"),
    "module": functools.partial(module, presorted=True, softplus=True, zero_top=False),
    "zero top": functools.partial(module, presorted=False, softplus=False, zero_top=True),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("width", range(2, 18))
def test_one_odd_row_in_each_tile(native, width, name):
    if not native.name.startswith("cpu"):
        pytest.skip("only the CPU has kernels for one width")
    hard = hard_rows(width, torch.float32)
    odd = [math.nan, math.inf, -math.inf, -65504.0, 3e38, -3e38, 1e-30, 0.0]
    tiles = len(hard) + 2 * len(odd) + 3
    x, grad = torch.randn(2, tiles, TILE, width)
    m = torch.rand(tiles, TILE, width) + 0.5
    x[: len(hard), 5] = hard
    for i, value in enumerate(odd):
        x[len(hard) + 2 * i, i, i % width] = m[len(hard) + 2 * i + 1, i, -i % width] = value
    # A gap that overflows, and results that do.
    x[-3, 0], x[-3, 0, 0], m[-3, 0] = -3e38, 3e38, 1e-30
    x[-2, 0, 0], m[-2, 0] = 1e4, 1e35
    x, m, grad = (t.flatten(0, 1) for t in (x, m, grad))

    parts = [
        with_gradients(CALLS[name], inputs, g)
        for *inputs, g in zip(*(t.split(TILE // 2) for t in (x, m, grad)), strict=True)
    ]
    expected = [torch.cat(each) for each in zip(*parts, strict=True)]
    assert_same_bits(list(with_gradients(CALLS[name], [x, m], grad)), expected)
