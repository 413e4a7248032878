"""oc.export_onnx and `order-calib export`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import order_calib as oc
from order_calib.cli.main import main
from order_calib.thresholds import SERVING_ERROR
from tests.samples import miscalibrated

onnxruntime = pytest.importorskip("onnxruntime")
SERVER = """
import sys
import numpy as np, onnxruntime
session, scores = onnxruntime.InferenceSession("model.onnx"), np.load("scores.npy")
np.savez("served.npz", *(session.run(None, {"scores": scores[:n]})[0] for n in (0, 1, 1000)))
assert "torch" not in sys.modules
"""


def classes(width):
    return miscalibrated(2000, width)


def one_score():
    x, labels = classes(2)
    return x[:, 1] - x[:, 0] + 1, labels


def several_labels():
    x, labels = classes(5)
    return x, labels[:, None] == torch.arange(5)


def case(x, labels, then=lambda calibrator: calibrator, **options):
    """A calibrator fitted on the first half of the rows, and the other half."""
    if options.get("probabilities"):
        x = x.sigmoid() if x.shape == labels.shape else x.softmax(1)
    return then(oc.fit(x[:1000], labels[:1000], **options)), x[1000:]


def masked():
    calibrator, x = case(*classes(6))
    x[::2, 4:], x[1::4, 3] = -torch.inf, x[1::4].amax(1)
    return calibrator, x


def extremes():
    """A calibrator with weights for each class, whose rows have a top far above the rest."""
    calibrator, x = oc.load(Path(__file__).parent / "fixtures/v3/head.safetensors"), classes(6)[0]
    x[::2, 0], x[::3, 1], x[::5, 2] = 1e9, -1e9, torch.finfo().max
    return calibrator, x[:1000]


def pixels():
    x, labels = classes(4)
    images = x.view(50, 5, 8, 4).movedim(-1, 1)
    return oc.fit(images, labels.view(50, 5, 8), dim=-3), x[:1000]


def biased():
    x, labels = classes(6)
    return case(x + torch.arange(6), labels, keep_predictions=False)


CALIBRATORS = {
    "ten classes": lambda: case(*classes(10), class_names=[*"abcdefghi", 'é, "j"']),
    "two columns": lambda: case(*classes(2)),
    "probabilities": lambda: case(*classes(10), probabilities=True),
    "masks and ties": masked,
    "extremes": extremes,
    "a head": lambda: case(*classes(4200)),
    "one score": lambda: case(*one_score()),
    "several probabilities": lambda: case(*several_labels(), multilabel=True, probabilities=True),
    "free predictions": biased,
    "adapted": lambda: case(*classes(4), then=lambda c: oc.adapt(c, [8, 1, 1, 2])),
    "adapted, one probability": lambda: case(
        *one_score(), then=lambda c: oc.adapt(c, 0.1), probabilities=True
    ),
    "adapted, several labels": lambda: case(
        *several_labels(), then=lambda c: oc.adapt(c, [0.1, 0.5, 0.2, 0.3, 0.05]), multilabel=True
    ),
    "pixels": pixels,
    "temperature, in float64": lambda: case(
        *classes(3), then=oc.Calibrator.double, method="temperature"
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_a_server_without_torch_gives_the_calibrators_results(name):
    calibrator, x = CALIBRATORS[name]()
    oc.export_onnx(calibrator, "model.onnx")
    np.save("scores.npy", x)
    subprocess.check_call([sys.executable, "-c", SERVER])
    rows = x[..., None, None] if calibrator.dim == -3 else x
    expected = calibrator.predict_proba(rows).view(x.shape).numpy()
    with np.load("served.npz") as batches:
        assert [len(served) for served in batches.values()] == [0, 1, 1000]
        for served in batches.values():
            own = expected[: len(served)]
            np.testing.assert_allclose(served, own, rtol=0, atol=1e-5)
            # A threshold can be tiny, so a small probability must be right as a share of itself.
            np.testing.assert_allclose(served, own, rtol=SERVING_ERROR / 2, atol=1e-30)
            if calibrator.binary or calibrator.multilabel:
                np.testing.assert_array_equal(served > 0.5, own > 0.5)
            else:
                np.testing.assert_array_equal(served.argmax(1), own.argmax(1))

    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["class_names"]) or []) == list(calibrator.class_names or ())
    assert metadata["input"] == ("probabilities" if calibrator.probabilities else "logits")
    assert metadata["order_calib_version"] == oc.__version__
    assert str(Path(oc.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_an_empty_batch_never_reaches_topk():
    """It would kill the process under onnxruntime 1.20 to 1.30, which the tests may not have."""
    oc.export_onnx(oc.fit(*classes(3), method="temperature"), "model.onnx")
    model = pytest.importorskip("onnx").load("model.onnx")
    sorted_values = [node.input[0] for node in model.graph.node if node.op_type == "TopK"]
    for name in sorted_values:
        model.graph.output.add().name = name
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for rows, rows_sorted in [(0, 1), (1, 1), (5, 5)]:
        found = session.run(sorted_values, {"scores": np.ones((rows, 3), np.float32)})
        assert {len(values) for values in found} == {rows_sorted}


def test_thresholds_are_in_the_metadata_as_strict_json():
    calibrator = oc.fit(*classes(3), method="temperature")
    calibrator.thresholds = {"answer": 0.1 + 0.2, "by class": torch.tensor([0, 0.5, torch.inf])}
    oc.export_onnx(calibrator, "model.onnx")
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    found = json.loads(metadata["thresholds"], parse_constant=pytest.fail)
    assert found == {"answer": 0.1 + 0.2, "by class": [0, 0.5, torch.finfo().max]}


@pytest.fixture
def saved():
    oc.save(oc.fit(*classes(3), method="temperature"), "calibrator")
    Path("model.onnx").write_text("old")


def test_the_command_writes_one_file_and_no_noise(saved):
    line = [sys.executable, "-m", "order_calib", "export", "calibrator", "-o", "model.onnx"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert (done.stderr, done.stdout.count("\n")) == ("", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["calibrator", "model.onnx"]
    assert onnxruntime.InferenceSession("model.onnx").get_inputs()[0].shape == ["batch", 3]


FAULTS = {
    "every row": lambda x: 3e-5,
    "extremes": lambda x: np.where(x >= 1e9, np.nan, 0),
    "masks": lambda x: np.isinf(x[:, 1:2]),
    "ties": lambda x: (x[:, :1] == x[:, 1:2]) & np.isfinite(x[:, :1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_disagrees_replaces_nothing(saved, monkeypatch, capsys, fault):
    def run(session, names, inputs, real=onnxruntime.InferenceSession.run):
        return [real(session, names, inputs)[0] + FAULTS[fault](inputs["scores"])]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    assert main(["export", "calibrator", "-o", "model.onnx"]) == 1
    assert "must agree with the calibrator" in capsys.readouterr().err
    assert Path("model.onnx").read_text() == "old" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("library", ["onnxscript", "onnxruntime"])
def test_a_missing_library_is_named(saved, monkeypatch, capsys, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert main(["export", "calibrator", "-o", "model.onnx"]) == 1
    assert f"extra onnx, and {library} is missing" in capsys.readouterr().err


def test_a_bare_module_is_refused():
    with pytest.raises(TypeError, match="result of fit"):
        oc.export_onnx(oc.nn.Temperature(), "model.onnx")
