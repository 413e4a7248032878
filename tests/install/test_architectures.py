"""Which GPUs a build serves."""

import os
import shutil
import subprocess
import sysconfig

import pytest

from tests.install.project import ROOT

NVCC_11_8 = "compute_35 compute_70 compute_75 compute_80 compute_86 compute_89 compute_90"
NVCC_13 = "compute_75 compute_80 compute_86 compute_89 compute_90 compute_100 compute_120"


@pytest.mark.parametrize(
    ("known", "asked", "visible", "develop", "expected"),
    [
        (NVCC_13, "", "", False, "75-real 80-real 90-real 100-real 120-real 120-virtual"),
        (NVCC_11_8, "", "", False, "75-real 80-real 90-real 90-virtual"),
        (NVCC_13, "", "No devices were found", True, "90"),
        (NVCC_13, "", "8.6\n8.6\n", True, "86"),
        (NVCC_11_8, "", "12.0\n", False, "90-virtual"),
        (NVCC_13, "8.0;9.0a 12.0+PTX", "8.6", False, "80-real 90-real 120"),
        (NVCC_11_8, "6.0 7.0 7.5 8.0+PTX", "", False, "75-real 80"),
        (NVCC_13, "Turing;Hopper", "", False, "75 90"),
        (NVCC_13, "6.0", "8.9", False, "89"),
    ],
)
def test_the_architectures(tmp_path, known, asked, visible, develop, expected):
    script = tmp_path / "choose.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/architectures.cmake")\n'
        f'set(OC_DEVELOP {develop})\nchoose_architectures(chosen "{known}" "{visible}")\n'
        'message("${chosen}")'
    )
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": asked}
    done = subprocess.run([cmake, "-P", script], env=environment, capture_output=True, text=True)
    assert done.stderr.strip().split(";") == expected.split()
