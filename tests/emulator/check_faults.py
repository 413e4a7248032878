"""The emulator reports each kind of fault. Run with --kernels, which names its build folder."""

import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def run(pytestconfig):
    program = Path(pytestconfig.getoption("--kernels")) / "faults"
    return lambda name: subprocess.check_output([program, name], text=True)


def test_faults_are_reported(run):
    assert "divergent barrier" in run("divergent barrier")
    assert "deadlock in a warp" in run("lonely shuffle")
    assert "past the end of shared memory" in run("overrun")


def test_the_hardwares_limits_hold(run):
    assert "1 to 1024 threads" in run("large block")
    assert "a grid holds" in run("empty grid")
    assert "48 KiB" in run("much shared memory")


def test_shared_memory_starts_poisoned(run):
    assert set(run("unwritten").split()) in ({"-1"}, {"255"})


def test_the_order_of_threads_varies(run):
    threads = run("order").split()
    assert len({tuple(threads[first : first + 64]) for first in range(0, len(threads), 64)}) > 8
