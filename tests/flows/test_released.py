"""What version 0.1 stored. `released/` holds its modules, their states, and what they computed."""

from pathlib import Path

import pytest
import torch

import order_calib as oc

FOLDER = Path(__file__).parent / "released"
ARGUMENTS = {
    "plain": {"hidden": (6, 6), "context_features": 0, "steps": 30, "activation": "tanh"},
    "conditioned": {"hidden": (8, 8), "context_features": 2, "steps": 50, "activation": "relu"},
}

pytestmark = pytest.mark.parametrize("name", ARGUMENTS)


def assert_computes_as_before(f, name):
    before = torch.load(FOLDER / "states.pt")[name]
    x, *context = before["inputs"]
    torch.testing.assert_close(f(x, *context), before["value"], atol=1e-4, rtol=0)
    torch.testing.assert_close(f.derivative(x, *context), before["derivative"], atol=3e-3, rtol=0)
    torch.testing.assert_close(f.inverse(before["value"], *context), x, atol=2e-4, rtol=0)
    assert {key: getattr(f, key) for key in ARGUMENTS[name]} == ARGUMENTS[name]


def test_a_state_loads_into_a_module_with_no_memory(name):
    with torch.device("meta"):
        f = oc.nn.Monotonic(**ARGUMENTS[name])
    f.load_state_dict(torch.load(FOLDER / "states.pt")[name]["state"], assign=True)
    assert_computes_as_before(f, name)


def test_a_pickled_module_opens(name):
    assert_computes_as_before(torch.load(FOLDER / "modules.pt", weights_only=False)[name], name)
