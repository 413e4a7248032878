"""A removed barrier or a shifted index fails the kernels' tests. Each case rebuilds a copy."""

import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).resolve().parents[2]

MUTATIONS = [
    ("rows.cu", "__syncthreads();  // x is staged", "", "test_sort.py"),
    ("sort.cuh", "__syncthreads();  // nobody still reads them", "", "test_sort.py"),
    ("group.cuh", "__syncthreads();  // the next scan overwrites the totals", "", "test_values.py"),
    (
        "integrand.cuh",
        "__syncthreads();  // the next evaluation overwrites",
        "//",
        "test_integrate.py",
    ),
    ("lookup.cu", "__syncthreads();  // the terms are staged", "", "test_lookup.py"),
    ("tail.cu", "__syncthreads();  // the head's heights go on top", "", "test_head.py"),
    (
        "walk.cuh",
        "const int next = first + kCount;",
        "const int next = first + kCount + 1;",
        "test_gradients.py",
    ),
    ("top.cu", "me == k - 1", "me == k - 2", "test_head.py"),
]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutant")
    for part in ("cmake", "csrc", "tests/emulator"):
        shutil.copytree(ROOT / part, folder / part)
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    options = [
        "-DOC_DEVELOP=ON",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CUDA_ARCHITECTURES=90-virtual",
        f"-DOC_PYBIND11={pybind11.get_include()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    subprocess.run(
        ["cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", *options], check=True
    )
    return folder


@pytest.mark.parametrize(
    ("name", "old", "new", "tests"), MUTATIONS, ids=[case[0] for case in MUTATIONS]
)
def test_a_mutation_is_caught(copy, name, old, new, tests):
    source = copy / "csrc" / "cuda" / name
    text = source.read_text()
    assert text.count(old) == 1
    source.write_text(text.replace(old, new))
    try:
        subprocess.run(["cmake", "--build", copy / "build", "--target", "emulator"], check=True)
    finally:
        source.write_text(text)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        f"--kernels={copy / 'build' / 'emulator'}",
    ]
    done = subprocess.run([*command, f"tests/ops/{tests}"], cwd=ROOT, capture_output=True)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
