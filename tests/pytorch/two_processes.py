"""Runs a function in two gloo processes on loopback."""

import datetime
import os
import sys

import torch
from torch import distributed


def in_two_processes(work, folder):
    """Calls `work(rank, folder)` in each, and raises what either raises."""
    torch.multiprocessing.spawn(_run, (work, folder), 2)


def _run(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    work(rank, folder)
    distributed.barrier()
    # After FSDP, gloo's threads outlive destroy_process_group. One that frees a tensor while Python
    # shuts down aborts the process, so the shutdown is skipped.
    os._exit(0)
