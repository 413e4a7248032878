"""The package builds and passes a short form of the tests with its oldest and newest dependencies.

The oldest are every minimum that pyproject.toml declares: Python, the build tools and the extras.
"""

import os
import re
import shutil
import sys

import pytest

from tests.install.project import ROOT, copy_project, environment, minimums, run
from tools.wheel import find_python

OLDEST_PYTHON = re.search(r'requires-python = ">=(.*)"', (ROOT / "pyproject.toml").read_text())[1]
TESTS = [
    *(f"tests/{folder}" for folder in ("ops", "nn", "fitting", "pytorch", "cli", "integrations")),
    *("tests/test_storage.py", "tests/test_onnx.py", "tests/metrics/test_plots.py"),
]
OPTIONS = ["-q", "--quick", "--disable-warnings", "--tb=short", "-rf"]
FOR_THE_TESTS = ["pytest", "peft", "accelerate"]


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_the_package_passes(tmp_path, age):
    python, requirements = sys.executable, list(minimums())
    if age == "oldest":
        python, requirements = find_python(f"python{OLDEST_PYTHON}"), minimums().values()
        assert python, f"Put python{OLDEST_PYTHON} on the PATH, with its headers."
    source = copy_project(tmp_path / "source")
    with environment(tmp_path / "venv", *requirements, *FOR_THE_TESTS, python=python) as python:
        tools = os.pathsep.join([str(python.parent), os.environ["PATH"]])
        install = [python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", source]
        run(*install, PATH=tools, CMAKE_ARGS="-DOC_CUDA=OFF")
        shutil.rmtree(source / "order_calib")
        assert "agrees" in run(python, "-m", "order_calib", "check", cwd=tmp_path).stdout
        assert " passed" in run(python, "-m", "pytest", *OPTIONS, *TESTS, cwd=source).stdout
