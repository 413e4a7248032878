"""Which processors a build serves, and what it says when it cannot compile."""

import os
import re
import shutil
import sys
import sysconfig

import pytest

from order_calib.runtime.backends import available as backends_here
from tests.install.project import ROOT, run

NVCC_11_8 = "compute_35 compute_70 compute_75 compute_80 compute_86 compute_89 compute_90"
NVCC_13 = " ".join(f"compute_{n}" for n in (75, 80, 86, 87, 89, 90, 100, 110, 103, 120))
SCRIPTS = sysconfig.get_path("scripts")
CMAKE = shutil.which("cmake", path=SCRIPTS) or "cmake"


def with_gpus(folder, printed):
    """A PATH with an nvidia-smi that prints this, and that fails unless these are numbers."""
    tool = folder / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho '{printed}'\nexit {int(not printed[:1].isdigit())}\n")
    tool.chmod(0o755)
    return os.pathsep.join([str(folder), SCRIPTS, os.environ["PATH"]])


@pytest.mark.parametrize(
    ("known", "asked", "visible", "develop", "expected"),
    [
        (NVCC_13, "", "", False, "75-real 80-real 90-real 100-real 110-real 120-real 120-virtual"),
        (NVCC_11_8, "", "", False, "75-real 80-real 90-real 90-virtual"),
        (NVCC_13, "", "No devices were found", True, "90"),
        (NVCC_13, "", "Failed to initialize NVML\nNVML library version: 535.104", True, "90"),
        (NVCC_13, "", "8.6\n8.6\n", True, "86"),
        (NVCC_11_8, "", "12.0\n", False, "90-virtual"),
        (NVCC_13, "8.0;9.0a 12.0+PTX", "8.6", False, "80-real 90-real 120"),
        (NVCC_11_8, "6.0 7.0 7.5 8.0+PTX", "", False, "75-real 80"),
        (NVCC_13, "Turing;Hopper", "", False, "75 90"),
        (NVCC_13, "Blackwell+Tegra", "", False, "110"),
        (NVCC_13, "Ampere+Tegra;Blackwell", "", False, "87 100-real 120"),
        (NVCC_13, "6.0", "8.9", False, "89"),
    ],
)
def test_the_architectures(tmp_path, known, asked, visible, develop, expected):
    script = tmp_path / "choose.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/architectures.cmake")\n'
        f"set(OC_DEVELOP {develop})\nfind_gpus(visible)\n"
        f'choose_architectures(chosen "{known}" "${{visible}}")\n'
        'message("${chosen}")'
    )
    done = run(CMAKE, "-P", script, TORCH_CUDA_ARCH_LIST=asked, PATH=with_gpus(tmp_path, visible))
    assert done.stderr.strip().split(";") == expected.split()


def test_the_demo_builds_what_runs_here_and_a_later_build_the_rest(tmp_path):
    def backends(host_only):
        options = [f"-DOC_HOST_ONLY={host_only}", f"-DPython_EXECUTABLE={sys.executable}"]
        path = with_gpus(tmp_path, "No devices were found")
        run(CMAKE, "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", *options, PATH=path)
        plan = (tmp_path / "build" / "build.ninja").read_text()
        return set(re.findall(r"-DOC_TARGET=(\w+)", plan))

    fastest = backends_here()[0].name.partition("-")[2] or "baseline"
    assert backends("ON") == {fastest}
    assert backends("OFF") >= {fastest, "baseline", *["cuda"] * bool(shutil.which("nvcc"))}


@pytest.mark.parametrize(
    ("compiler", "said"), [("c++", "no Python.h"), ("false", "no usable C++ compiler")]
)
def test_setup_names_what_is_missing(tmp_path, compiler, said):
    code = (
        "import runpy, setuptools, sys, sysconfig; setuptools.setup = lambda: None; "
        "sysconfig.get_path = lambda name: '.'; runpy.run_path(sys.argv[1])"
    )
    done = run(sys.executable, "-c", code, ROOT / "setup.py", cwd=tmp_path, CXX=compiler)
    assert said in done.stderr
