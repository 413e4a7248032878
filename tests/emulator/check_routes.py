"""No call takes a fused route that the estimate of `make cost` puts behind the unfused one."""

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends
from tools.cost import counting, model
from tools.cost.workloads.integrate import integration
from tools.cost.workloads.modules import module

# Both sides of each layout, and of the limits on the classes.
WIDTHS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 17, 49, 65, 112, 113]
DEPTHS = [1, 2, 3]
ROWS = 256
# One layer, two even ones and two uneven ones, on both sides of each limit.
INTEGRANDS = [(1,), (8,), (64,), (128,)]
INTEGRANDS += [(width, width) for width in (1, 10, 28, 29, 32, 33, 64, 128)]
INTEGRANDS += [(32, 1), (33, 1), (56, 1), (57, 1), (57, 16), (64, 16), (2, 64)]


def is_fused(emulator, width, hidden, dtype=torch.float32):
    with backends.use(emulator.backend):
        out = oc.nn.OrderInvariant(width, hidden)(torch.zeros(1, width, dtype=dtype))
    return "MapNetwork" in out.grad_fn.name()


def networks_to_try(emulator, width):
    """For each depth: the narrowest that is fused, the same made uneven, and a wide one."""
    for depth in DEPTHS:
        fused = [units for units in range(1, 65) if is_fused(emulator, width, (units,) * depth)]
        if fused:
            yield (fused[0],) * depth
            yield (*[1] * (depth - 1), min(64, fused[0] * depth))
            yield (33,) * depth


@pytest.mark.parametrize(
    "options", [{}, {"kind": oc.nn.OrderPreserving, "dtype": torch.bfloat16}], ids=["oi", "op"]
)
def test_a_fused_module_is_ahead_of_the_op_beside_cublas(emulator, options):
    pairs = {
        (width, hidden): [
            counting.count(
                emulator, module("", ROWS, width, 0, fused=fused, hidden=hidden, **options)
            )
            for fused in (True, False)
        ]
        for width in WIDTHS
        for hidden in set(networks_to_try(emulator, width))
        if is_fused(emulator, width, hidden)
    }
    kernels = counting.assemble(each for pair in pairs.values() for each in pair)
    ratios = {size: a.estimate(kernels) / b.estimate(kernels) for size, (a, b) in pairs.items()}
    print(f"{len(ratios)} modules, at most {max(ratios.values()):.2f} of the unfused estimate")
    behind = {size: round(ratio, 2) for size, ratio in ratios.items() if ratio > 1}
    assert not behind, str(behind)


def test_the_usual_module_is_fused_up_to_its_limits(emulator):
    assert [width for width in WIDTHS if not is_fused(emulator, width, (50, 50))] == [1, 113]
    assert not is_fused(emulator, 10, (65,))
    assert not is_fused(emulator, 10, (50, 50), torch.float64)


def integrand_is_fused(emulator, hidden, activation, dtype):
    integrand = oc.nn.Integrand(hidden, activation=activation).to(dtype)
    with backends.use(emulator.backend):
        out = oc.integrate(integrand, torch.ones(1, dtype=dtype))
    return "Integrate" in out.grad_fn.name()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_fused_integrand_is_ahead_of_the_reference(emulator, activation, dtype):
    counted = {
        hidden: counting.count(emulator, integration(hidden, 0, activation, dtype))
        for hidden in INTEGRANDS
        if integrand_is_fused(emulator, hidden, activation, dtype)
    }
    assert (32, 32) in counted
    kernels = counting.assemble(counted.values())
    for hidden, each in counted.items():
        assert each.estimate(kernels) < model.quadrature_estimate(hidden, dtype.itemsize), hidden
