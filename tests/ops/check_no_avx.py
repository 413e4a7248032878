"""Under qemu, as an x86-64 processor without AVX, the baseline gives the same bits."""

import subprocess
import sys
from pathlib import Path

import order_calib as oc


def test_the_baseline_needs_no_avx():
    command = [
        sys.executable,
        "-I",
        Path(__file__).with_name("bare_kernels.py"),
        Path(oc.__file__).parent,
    ]
    here = subprocess.check_output(command, text=True).split()
    emulated = subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command], text=True)
    assert emulated.split() == ["cpu", here[-1]]
