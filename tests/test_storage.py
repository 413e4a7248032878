import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import order_calib as oc
from tests.samples import FITS, MODULES, assert_same_bits, fitted, scores_for, shaken

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    oc.save(fitted("auto"), tmp_path / "calibrator.safetensors")
    return tmp_path / "calibrator.safetensors"


@pytest.mark.parametrize("name", [*FITS, *(f"nn.{name}" for name in MODULES)])
def test_round_trips(path, name):
    module = fitted(name) if name in FITS else shaken(MODULES[name[3:]](6))
    x = scores_for(name, 20, 1)[0]
    oc.save(module, path)
    emptied = copy.deepcopy(module)
    for tensor in emptied.state_dict().values():
        tensor.zero_()
    emptied.load_state_dict(module.state_dict())
    for other in (oc.load(path), pickle.loads(pickle.dumps(module)), emptied):
        assert_same_bits(other(x), module(x))
        assert getattr(other, "report", None) == getattr(module, "report", None)
    torch.testing.assert_close(emptied.double()(x), module(x), atol=1e-4, rtol=1e-4)


def test_a_new_process_gives_the_same_bits(path):
    code = (
        "import sys, order_calib as oc; print(oc.load(sys.argv[1])([1.5, 0, 2, 3, -4, 5]).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path])
    assert json.loads(printed) == fitted("auto")([1.5, 0, 2, 3, -4, 5]).tolist()


def test_files_of_format_version_1_still_open():
    expected = torch.load(FIXTURES / "v1" / "expected.pt")
    assert 2 * len(list(FIXTURES.glob("v1/*.safetensors"))) == len(expected)
    for file in FIXTURES.glob("v1/*.safetensors"):
        out = oc.load(file)(expected[f"{file.stem}.in"])
        torch.testing.assert_close(out, expected[f"{file.stem}.out"], atol=1e-4, rtol=1e-4)


def rewrite(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, metadata | changes)


def network(**fields):
    return json.dumps(
        {"module": "OrderInvariant", "num_classes": 6, "hidden": [4], "dim": -1, "head": None}
        | fields
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"a": torch.zeros(1)}, path), "not a calibrator"),
        (lambda path: rewrite(path, version="2"), "upgrade"),
        (lambda path: rewrite(path, architecture="{"), "damaged"),
        (lambda path: rewrite(path, architecture="[" * 10**5), "damaged"),
        (lambda path: rewrite(path, architecture="3"), "damaged"),
        (lambda path: rewrite(path, report="[]"), "damaged"),
        (lambda path: rewrite(path, architecture=network(module="os.system")), "damaged"),
        (
            lambda path: rewrite(path, architecture=network(num_classes=10**12)),
            "num_classes must be",
        ),
        (lambda path: rewrite(path, architecture=network(hidden=[4] * 10**5)), "hidden layers"),
        (
            lambda path: rewrite(
                path, architecture=network(num_classes=2**24, hidden=[65536] * 16)
            ),
            "damaged",
        ),
    ],
)
def test_a_bad_file_is_refused(path, spoil, message):
    spoil(path)
    with pytest.raises(ValueError, match=message):
        oc.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(self, data):
        self.write_text("part")
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(TypeError, match="Linear"):
        oc.save(torch.nn.Linear(2, 2), path)
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        oc.save(fitted("diag"), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_sizes_may_be_numpy_integers(path):
    module, x = (
        shaken(oc.nn.OrderInvariant(np.int64(6), [np.int32(3)], head=np.int64(2))),
        torch.randn(2, 6),
    )
    oc.save(module, path)
    assert_same_bits(oc.load(path)(x), module(x))
