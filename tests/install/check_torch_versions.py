"""One wheel passes a short form of the tests under the oldest and the newest torch.

Each environment takes several gigabytes.
"""

import re
import shutil
import sys

import pytest

from tests.install.project import ROOT, copy_project, run

OLDEST = re.search(r'"torch>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
TESTS = ["tests/ops", "tests/nn", "tests/fitting", "tests/pytorch", "tests/test_storage.py"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = copy_project(tmp_path_factory.mktemp("source"))
    run(sys.executable, "-m", "build", "--wheel", folder)
    shutil.rmtree(folder / "order_calib")
    return folder


@pytest.mark.parametrize("torch", [f"torch=={OLDEST}.*", "torch"])
def test_the_wheel_passes(source, tmp_path, torch):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    try:
        run(
            python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            torch,
            *source.glob("dist/*.whl"),
            "pytest",
            "onnxscript",
            "onnxruntime",
            "scikit-learn",
        )
        print(run(python, "-m", "order_calib", "check", cwd=tmp_path).stdout)
        assert " passed" in run(python, "-m", "pytest", "-q", "--quick", *TESTS, cwd=source).stdout
    finally:
        shutil.rmtree(tmp_path / "venv")
