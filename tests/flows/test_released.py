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
    assert f.floor == 0
    assert {key: getattr(f, key) for key in ARGUMENTS[name]} == ARGUMENTS[name]


def test_a_state_loads_into_a_module_with_no_memory(name):
    with torch.device("meta"):
        f = oc.nn.Monotonic(**ARGUMENTS[name])
    f.load_state_dict(torch.load(FOLDER / "states.pt")[name]["state"], assign=True)
    assert_computes_as_before(f, name)


def test_a_pickled_module_opens(name):
    assert_computes_as_before(torch.load(FOLDER / "modules.pt", weights_only=False)[name], name)


def test_the_floor_goes_with_the_weights(name, tmp_path):
    new, old = (oc.nn.Monotonic(**ARGUMENTS[name]) for _ in range(2))
    state = torch.load(FOLDER / "states.pt")[name]["state"]
    torch.nn.Sequential(old).load_state_dict({f"0.{key}": t for key, t in state.items()})
    assert "floor" not in state
    oc.save(old, tmp_path / "old.safetensors")
    assert_computes_as_before(oc.load(tmp_path / "old.safetensors"), name)
    new.load_state_dict({}, strict=False)
    old.load_state_dict(new.state_dict())
    assert old.floor == new.floor > 0


def test_a_saved_file_opens(name):
    assert_computes_as_before(oc.load(FOLDER / f"{name}.safetensors"), name)
