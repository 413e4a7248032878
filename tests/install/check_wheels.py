"""The wheels that `make wheel` left in dist/ hold every kernel, and run without a compiler."""

import json
import re
import sys
import zipfile

import pytest

from tests.install.project import ROOT, environment, minimums, run

TOOLS = ROOT / "build" / "wheel-tools" / "bin"
WHEELS = sorted(ROOT.glob("dist/*.whl"))
PINNED_TORCH = re.search(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text(), re.M)[0]
# Prints each OpenMP runtime that the process has loaded, once a kernel has run on two threads.
RUNTIMES = """
import torch, order_calib as oc
torch.set_num_threads(2)
oc.sort(torch.randn(10000, 100))
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
"""


@pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: wheel.name)
def test_a_wheel_holds_one_library_with_code_for_the_common_gpus(wheel, tmp_path):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if ".so" in name]
        module = archive.extract(name, tmp_path)
    symbols = run(TOOLS / "x86_64-conda-linux-gnu-objdump", "-T", module).stdout
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 28
    assert run(TOOLS / "patchelf", "--print-rpath", module).stdout.strip() == ""

    def architectures(option):
        listed = run(TOOLS / "cuobjdump", option, module).stdout
        return sorted(set(map(int, re.findall(r"sm_(\d+)", listed))))

    assert architectures("--list-elf") == [75, 80, 90, 100, 110, 120]
    assert architectures("--list-ptx") == [120]


@pytest.mark.parametrize("torch", [minimums()["torch"], PINNED_TORCH])
def test_one_wheel_runs_its_kernels_on_the_threads_of_any_torch(tmp_path, torch):
    wheels = [wheel for wheel in WHEELS if f"-cp3{sys.version_info.minor}-" in wheel.name]
    assert wheels, "Run `make wheel` first."
    with environment(tmp_path / "venv", torch) as python:
        no_compiler = {"cwd": tmp_path, "PATH": str(python.parent)}
        run(python, "-m", "pip", "install", "--only-binary", ":all:", *wheels, **no_compiler)
        found = json.loads(run("order-calib", "check", "--json", **no_compiler).stdout)
        assert found["passed"] and "cpu" in found["backends"]
        (runtime,) = run(python, "-c", RUNTIMES, **no_compiler).stdout.split()
        assert runtime.startswith(str(tmp_path))
