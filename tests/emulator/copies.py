"""Builds the emulator from a copy of the sources, and runs tests on it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[2]


def configure(folder, architecture):
    for part in ("cmake", "csrc", "tests/emulator"):
        shutil.copytree(ROOT / part, folder / part)
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    options = [
        "-DOC_DEVELOP=ON",
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-virtual",
        f"-DOC_PYBIND11={pybind11.get_include()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    subprocess.run(
        ["cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", *options], check=True
    )


def build(folder):
    subprocess.run(["cmake", "--build", folder / "build", "--target", "emulator"], check=True)


def run_quick_tests(folder, *chosen):
    options = ["-x", "--quick", "--tb=line", "-p", "no:cacheprovider"]
    kernels = f"--kernels={folder / 'build' / 'emulator'}"
    command = [sys.executable, "-m", "pytest", *options, kernels, *chosen]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
