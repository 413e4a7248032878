"""A removed barrier or a shifted index fails the quick tests. Each case rebuilds a copy."""

import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).resolve().parents[2]

RACE, WRONG = "a race in shared memory", "assert"


def without_barrier(name, reason, tests, evidence=RACE):
    return name, f"__syncthreads();  // {reason}", "//", tests, evidence


# The file, its text before and after, the tests to run, and what their failure must say.
MUTATIONS = [
    without_barrier("rows_forward.cu", "x is staged", "test_sort.py", "shared memory"),
    without_barrier("sort.cuh", "nobody still reads them", "test_sort.py"),
    without_barrier("top.cu", "nobody still reads them", "test_head.py"),
    without_barrier("group.cuh", "the next scan overwrites the totals", "test_values.py"),
    without_barrier("integrand.cuh", "the next evaluation overwrites", "test_integrate.py"),
    without_barrier("lookup.cu", "the terms are staged", "test_lookup.py", "shared memory"),
    without_barrier("sweep.cu", "every warp has given", "test_sweep.py"),
    without_barrier("tail.cu", "the head's heights go on top", "test_head.py", WRONG),
    ("sort.cuh", "group.barrier();  // nobody", "//", "test_sort.py", RACE),
    ("rows_forward.cu", "L::fill(buffers.other, T{});", "", "test_values.py", "unwritten"),
    (
        "lookup.cu",
        "k * kWarp < remaining",
        "k * kWarp <= remaining",
        "test_lookup.py",
        "outside every tensor",
    ),
    (
        "walk.cuh",
        "row.logit(row.first + kCount)",
        "row.logit(row.first + kCount - 1)",
        "test_gradients.py",
        "jacobian mismatch",
    ),
    ("top.cu", "me == k - 1", "me == k - 2", "test_head.py", WRONG),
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
    ("name", "old", "new", "tests", "evidence"), MUTATIONS, ids=[case[0] for case in MUTATIONS]
)
def test_a_mutation_is_caught(copy, name, old, new, tests, evidence):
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
        "--quick",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        f"--kernels={copy / 'build' / 'emulator'}",
    ]
    done = subprocess.run(
        [*command, f"tests/ops/{tests}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert evidence in done.stdout.lower()
