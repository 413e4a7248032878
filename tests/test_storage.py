import copy
import functools
import io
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
from order_calib.nn.served import Map
from order_calib.storage.file import _checksum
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


@pytest.mark.parametrize(
    "file",
    sorted(FIXTURES.glob("v?/*.safetensors")) + sorted(FIXTURES.glob("v?/*.pickle")),
    ids=lambda file: f"{file.parent.name}-{file.name}",
)
def test_what_a_release_stored_gives_the_same_results(file, path):
    expected = torch.load(file.parent / "expected.pt")
    stored = pickle.loads(file.read_bytes()) if file.suffix == ".pickle" else oc.load(file)
    oc.save(stored, path)
    for module in (stored, oc.load(path), pickle.loads(pickle.dumps(stored))):
        out = module(expected[f"{file.stem}.in"])
        torch.testing.assert_close(out, expected[f"{file.stem}.out"], atol=2e-5, rtol=2e-5)
        assert str(getattr(module, "report", "")) == str(
            getattr(oc.load(file.with_suffix(".safetensors")), "report", "")
        )


def test_a_version_1_pickle_inside_a_model_keeps_its_type_and_gradients():
    (calibrator,) = torch.load(FIXTURES / "v1" / "auto-in-a-model.pt", weights_only=False)
    expected = torch.load(FIXTURES / "v1" / "expected.pt")
    assert type(calibrator) is oc.Calibrator and type(calibrator.report) is oc.Report
    assert {(p.dtype, p.requires_grad) for p in calibrator.parameters()} == {(torch.float64, True)}
    torch.testing.assert_close(
        calibrator(expected["auto.in"]), expected["auto.out"], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", MODULES)
def test_a_released_state_dict_still_loads(name):
    case, module = torch.load(FIXTURES / "v1" / "state-dicts.pt")[name], MODULES[name](6)
    module.load_state_dict(case["state"])
    torch.testing.assert_close(module(case["in"]), case["out"], atol=1e-4, rtol=1e-4)


# Every module of oc.nn, as v3/modules.pt and v3/state-dicts.pt hold it.
RELEASED_MODULES = {
    **{name: functools.partial(make, 6) for name, make in MODULES.items()},
    "frozen": lambda: MODULES["diag"](6).freeze(),
    "diag-tanh": lambda: oc.nn.Diagonal(
        (5, 4), panels=64, bounds=(-8, 24), slope=0.5, activation="tanh"
    ),
    "integrand": lambda: oc.nn.Integrand((6, 5), context_features=2),
    "monotonic": lambda: oc.nn.Monotonic((6, 5), steps=20, activation="tanh"),
    "monotonic-context": lambda: oc.nn.Monotonic((6, 5, 4), context_features=2),
}


@pytest.mark.parametrize("name", RELEASED_MODULES)
def test_a_version_3_module_computes_as_it_did(backend, name):
    case = torch.load(FIXTURES / "v3" / "state-dicts.pt", backend.device_type)[name]
    pickled = torch.load(FIXTURES / "v3" / "modules.pt", backend.device_type, weights_only=False)
    loaded = RELEASED_MODULES[name]()
    loaded.load_state_dict(case["state"])
    x, *context = case["in"]
    for module in (loaded, pickled[name]):
        for method, expected in case["results"].items():
            if method == "integral":
                found = oc.integrate(module, x, context=context[0])
            else:
                found = getattr(module, method)(x, *context)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_pickle_holds_the_file_and_keeps_the_modules_state():
    calibrator = fitted("freed").double().train()
    calibrator.map.bias.requires_grad_()
    data = pickle.dumps(calibrator)
    assert b"order_calib.maps" not in data
    again = pickle.loads(data)
    assert again.training and again.map.bias.dtype == torch.float64
    assert [name for name, p in again.named_parameters() if p.requires_grad] == ["map.bias"]
    torch.save(calibrator, buffer := io.BytesIO())
    buffer.seek(0)
    assert torch.load(buffer, "meta", weights_only=False).map.bias.is_meta


class Doubling(Map):
    def forward(self, x):
        return 2 * x


def test_a_pickle_of_attributes_from_version_3_gains_the_new_ones():
    calibrator = oc.Calibrator(oc.nn.Temperature(), 3, -1, False, False)
    calibrator.foreign = torch.nn.Linear(2, 2)
    del calibrator.thresholds, calibrator.score_column
    opened = object.__new__(oc.Calibrator)
    opened.__setstate__(calibrator.__getstate__())
    assert (opened.thresholds, opened.score_column) == ({}, None)


def test_a_calibrator_with_a_foreign_part_is_still_pickled_and_copied():
    calibrator, x = fitted("temperature"), torch.randn(3, 6)
    calibrator.map = Doubling()
    for other in (pickle.loads(pickle.dumps(calibrator)), copy.deepcopy(calibrator)):
        assert_same_bits(other(x), calibrator(x))


CHANGES = {
    "activation": lambda module: module.net.__setitem__(1, torch.nn.Tanh()),
    "appended": lambda module: module.net.append(torch.nn.Tanh()),
    "removed": lambda module: delattr(module.net, "1"),
    "forward": lambda module: setattr(module.net[0], "forward", torch.tanh),
    "network": lambda module: setattr(module, "network", torch.mul),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_a_file_would_lose_is_refused_and_is_pickled_whole(change, tmp_path):
    calibrator = fitted("temperature")
    calibrator.map = oc.nn.OrderInvariant(6)
    change(calibrator.map)
    for module in (calibrator, calibrator.map):
        with pytest.raises(ValueError, match="changed after it was built"):
            oc.save(module, tmp_path / "changed.safetensors")
    assert repr(pickle.loads(pickle.dumps(calibrator))) == repr(calibrator)


def test_a_calibrator_is_saved_as_the_same_bytes_every_time(tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(8)]
    for path in paths:
        oc.save(fitted("auto"), path)
    assert len({path.read_bytes() for path in paths}) == 1


def test_no_flipped_bit_goes_unnoticed(path):
    data = path.read_bytes()
    for place in range(0, len(data), 7):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        with pytest.raises(ValueError, match=path.name):
            oc.load(path)


def test_class_names_and_the_mask_level_are_kept(path):
    x, labels = scores_for("auto", 200, 0)
    calibrator = oc.fit(x * 1e7, labels, class_names=np.array(list("abcdef")))
    oc.save(calibrator, path)
    loaded = oc.load(path)
    assert (
        loaded.class_names == tuple("abcdef") and loaded.mask_level == calibrator.mask_level < -1e8
    )


def test_thresholds_travel_with_their_calibrator(path):
    calibrator, by_class = fitted("auto"), [0, 1e-300, 0.1, 0.5, 1, torch.inf]
    calibrator.thresholds = {
        "float": 0.1 + 0.2,
        "never": torch.inf,
        "NumPy's": np.float32(0.5),
        "é": torch.tensor(0.25),
        "list": by_class,
        "array": np.array(by_class),
        "tensor": torch.tensor(by_class, dtype=torch.float64),
    }
    oc.save(calibrator, path)
    for other in (oc.load(path), pickle.loads(pickle.dumps(calibrator))):
        assert list(other.thresholds) == list(calibrator.thresholds)
        found = list(other.thresholds.values())
        assert found[:4] == [0.1 + 0.2, torch.inf, 0.5, 0.25]
        assert {type(value) for value in found[:4]} == {float}
        assert [tensor.tolist() for tensor in found[4:]] == [by_class] * 3


def test_what_version_4_added_opens():
    assert oc.load(FIXTURES / "v3" / "auto.safetensors").thresholds == {}
    found = oc.load(FIXTURES / "v4" / "thresholds.safetensors").thresholds
    assert (found["answer"], found["list"].tolist()) == (0.75, [0.1, 0.2, torch.inf])
    assert oc.load(FIXTURES / "v4" / "column.safetensors").score_column == "svm"


@pytest.mark.parametrize(
    "thresholds",
    [{1: 0.5}, {"a": torch.nan}, {"a": [0.5] * 5}, {"a": [[0.5] * 6]}, {"a": "0.5"}, {"a": None}],
)
def test_what_is_no_threshold_is_not_saved(path, thresholds):
    calibrator, before = fitted("auto"), path.read_bytes()
    calibrator.thresholds = thresholds
    with pytest.raises((TypeError, ValueError), match="thresholds"):
        oc.save(calibrator, path)
    assert path.read_bytes() == before


def test_a_calibrator_on_the_meta_device_is_pickled():
    calibrator = oc.load(FIXTURES / "v1" / "auto.safetensors").to("meta")
    as_released = pickle.dumps(calibrator, 0).replace(b"storage.older.blend", b"storage.blend")
    assert b"order_calib.storage.blend" in as_released
    assert pickle.loads(as_released).map.log_slope.is_meta


def test_a_monotonic_network_is_saved(path):
    module, x, context = (
        oc.nn.Monotonic((4, 4), context_features=2, steps=20),
        torch.randn(5),
        torch.randn(5, 2),
    )
    oc.save(module, path)
    assert_same_bits(oc.load(path)(x, context), module(x, context))


def rewrite(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    metadata = {key: text for key, text in (metadata | changes).items() if key != "checksum"}
    safetensors.torch.save_file(
        tensors, path, metadata | {"checksum": _checksum(metadata, tensors)}
    )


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
        (lambda path: rewrite(path, version="5"), "upgrade"),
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
