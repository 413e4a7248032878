"""Which CUDA kernels a call launches. Run with --kernels build/emulator."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import order_calib as oc
from order_calib.cli.check import check_backends
from order_calib.runtime import backends
from tests.ops.test_serving import calibrator, curves
from tools.cost.sass import short_name

MOST_LAUNCHES_A_STEP = 3


def test_the_check_launches_every_kernel(emulator):
    code = Path(emulator.module.__file__).read_bytes()
    compiled = {name.decode() for name in re.findall(rb"\.entry (\w+)", code)}
    with emulator.counting() as launches:
        assert check_backends([emulator.backend])["emulator"]["failures"] == []
    missed = map(short_name, compiled - {launch["kernel"] for launch in launches})
    # The kernel `nothing` is only asked about, and 64-bit offsets take over 2³¹ elements.
    assert len(compiled) > 100
    assert [name for name in missed if name != "nothing" and "unsigned long" not in name] == []


def integral(hidden):
    g = oc.nn.Integrand(hidden, context_features=8)
    return lambda x, context: oc.integrate(g, x, context=context)


ROWS, CONTEXTS = [(128, 100)], [(256,), (256, 8)]
# A function, the shapes of its inputs, and the budget for both passes.
CALLS = {
    "op": (lambda: oc.order_preserving, ROWS * 2, 2),
    "OrderInvariant": (lambda: oc.nn.OrderInvariant(100), ROWS, 5),
    "OrderPreserving": (lambda: oc.nn.OrderPreserving(100), ROWS, 5),
    "Temperature": (oc.nn.Temperature, ROWS, 3),
    "Diagonal": (oc.nn.Diagonal, ROWS, 9),
    "integrate": (lambda: integral((10, 10)), CONTEXTS, 3),
    "integrate, swept": (lambda: integral((50, 50)), CONTEXTS, 5),
    "Monotonic": (lambda: oc.nn.Monotonic((50, 50), context_features=8), CONTEXTS, 8),
    "Monotonic, no context": (lambda: oc.nn.Monotonic((50, 50)), CONTEXTS[:1], 5),
    "calibrator": (lambda: calibrator(100), ROWS, 2),
    "calibrator, probabilities": (lambda: calibrator(100).predict_proba, ROWS, 2),
    "curves": (lambda: curves(100, 5), ROWS, 2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("times", [1, 600], ids=["small", "large"])
def test_a_call_keeps_to_its_budget(emulator, name, times):
    make, shapes, budget = CALLS[name]
    function, steps, launch = make(), [], backends.Backend.launch
    inputs = [torch.randn(times * rows, *rest, requires_grad=True) for rows, *rest in shapes]

    def counted(*args, **fields):
        # Of a large batch no block runs, so it only shows what is launched.
        with emulator.counting(share=float(times == 1)) as launches:
            launch(*args, **fields)
        steps.append(len(launches))

    with (
        backends.use(emulator.backend),
        mock.patch.object(backends.Backend, "launch", counted),
        mock.patch("torch.sort", side_effect=AssertionError("the reference ran")),
    ):
        out = function(*inputs)
        forward = len(steps)
        out.backward(torch.ones_like(out))
    assert 0 < forward < len(steps)
    assert max(steps) <= MOST_LAUNCHES_A_STEP
    # Many blocks' sums may be added up in two launches.
    assert sum(steps) <= budget + (times > 1)
