import subprocess
import sys

import pytest
import torch

from tests.pytorch.subjects import CALIBRATION_MODULES, CALIBRATORS, SUBJECTS, sample
from tests.samples import hard_rows

ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def inputs(name):
    x = sample(name, 40, seed=4)
    if "probabilities" in name:
        return x.masked_fill(x < 1e-3, 0)
    return torch.cat([x, hard_rows(6, torch.float32)[:12]])


def test_exported_programs_run_without_this_package(tmp_path, pytestconfig):
    names = ["fit-auto", "monotonic", "op-head"] if pytestconfig.getoption("--quick") else SUBJECTS
    for name in names:
        module = SUBJECTS[name]().eval()
        x = inputs(name) if name in CALIBRATORS else sample(name, 9)
        program = torch.export.export(module, (sample(name),), dynamic_shapes=ANY_BATCH)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save((x, module(x).detach()), tmp_path / f"{name}.pt")
    code = """
import pathlib, sys, torch
sys.modules["order_calib"] = None
for path in pathlib.Path().glob("*.pt2"):
    x, expected = torch.load(path.with_suffix(".pt"))
    torch.testing.assert_close(torch.export.load(path).module()(x), expected, atol=1e-3, rtol=1e-4)
    print(path)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert len(printed.split()) == len(names)


@pytest.mark.quick(name=["fit-auto", "fit-multilabel", "diag"])
@pytest.mark.parametrize("name", [*CALIBRATORS, *CALIBRATION_MODULES])
def test_onnx_runtime_gives_the_same_predictions_and_probabilities(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    module, x = SUBJECTS[name]().eval(), inputs(name) if name in CALIBRATORS else sample(name, 40)
    path = tmp_path / "calibrator.onnx"
    torch.onnx.export(
        module, (sample(name),), path, input_names=["x"], dynamic_shapes=ANY_BATCH, verbose=False
    )
    actual = torch.from_numpy(
        runtime.InferenceSession(path).run(None, {"x": x.numpy()})[0]
    ).softmax(1)
    expected = module(x).detach().softmax(1)
    assert torch.equal(actual.argmax(1), expected.argmax(1))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.xfail(torch.__version__ < "2.10", reason="torch 2.9 fixes a batch size of 1")
def test_an_export_from_one_row_takes_any_batch():
    module, x = SUBJECTS["fit-head"]().eval(), sample("fit-head")
    assert module.map.by_class
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(module, (x[:1],), dynamic_shapes=shapes, verbose=False)
    torch.testing.assert_close(program(x)[0], module(x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_calibrator_gives_the_same_results():
    module, x = SUBJECTS["fit-auto"](), inputs("fit-auto")
    torch.testing.assert_close(
        torch.jit.trace(module, sample("fit-auto"))(x), module(x), atol=1e-3, rtol=1e-4
    )
