"""Many rows, and one tensor of more than 2^31 elements. That takes 16 GB of memory."""

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends
from tests.samples import (
    adjacent_floats,
    assert_same_bits,
    assert_strict_order,
    shaken,
    with_gradients,
)


@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
def test_a_module_keeps_strict_order_in_ten_million_rows(family):
    shape = 100_000, 10
    for turn in range(25):
        # From slopes near 1 to slopes that vanish.
        module, noise = shaken(family(10), turn / 40), 3 * torch.randn(shape)
        masked = noise.masked_fill(torch.rand(shape) < 0.3, -torch.inf)
        for x in (noise, noise.round(), adjacent_floats(shape, torch.float32), masked):
            with torch.no_grad():
                assert_strict_order(x, module(x))


@pytest.mark.parametrize("width", [250, 5000])
def test_the_last_rows_of_a_huge_tensor(width):
    rows = 2**31 // width + 100
    last, m = torch.randn(50, width).bfloat16(), torch.rand(width)
    x = torch.zeros(rows, width, dtype=torch.bfloat16)
    x[-50:] = last
    functions = [
        lambda x: oc.order_preserving(x, m),
        oc.nn.Temperature(temperature=3),
        oc.nn.OrderInvariant(width, 2, head=1),
    ]
    assert oc.backend(x) != backends.REFERENCE.name
    with torch.no_grad():
        for function in functions:
            torch.testing.assert_close(function(x)[-50:].clone(), function(last))

    grad = torch.randn(width)
    out = functions[0](x.requires_grad_())
    out.untyped_storage().resize_(0)  # the backward pass does not read it
    (actual,) = torch.autograd.grad(out, x, grad.expand(rows, width))
    assert_same_bits(actual[-50:], with_gradients(functions[0], [last], grad.expand(50, width))[1])
