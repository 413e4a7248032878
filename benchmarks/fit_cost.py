"""The time and memory of `oc.fit`, each case in a process of its own. Memory is read from Linux."""

import concurrent.futures
import multiprocessing
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record
from benchmarks.serving import synthetic

# Rows, classes, and the rows of a batch if they are streamed.
_CASES = [
    (5000, 100, 0),
    (50000, 100, 0),
    (25000, 1000, 0),
    (250000, 1000, 0),
    (10**6, 21, 50000),
    (10**7, 21, 50000),
    (20000, 50257, 250),
]
_WARM_UP_ROWS = 500


def _memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _fit(rows: int, width: int, batch: int) -> Record:
    """With a `batch`, the rows come as a stream."""
    oc.fit(*synthetic(_WARM_UP_ROWS, 10))
    x, labels = synthetic(batch or rows, width)
    making = 0.0

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        nonlocal making
        for seed in range(rows // batch):
            start = time.perf_counter()
            synthetic(batch, width, seed, out=(x, labels))
            making += time.perf_counter() - start
            yield x, labels

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _memory("VmRSS"), time.perf_counter()
    oc.fit(batches()) if batch else oc.fit(x, labels)
    seconds = round(time.perf_counter() - start - making, 2)
    memory = {"added_bytes": _memory("VmHWM") - before, "process_bytes": _memory("VmHWM")}
    return {"rows": rows, "width": width, "streamed": bool(batch), "seconds": seconds} | memory


def fit_cost(device: torch.device, logits: Path) -> Iterator[Record]:
    for case in _CASES:
        context, threads = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
        with concurrent.futures.ProcessPoolExecutor(
            1, context, torch.set_num_threads, threads
        ) as pool:
            yield pool.submit(_fit, *case).result()


CPU_ONLY = True


def fit_cost_table(records: list[Record]) -> str:
    return tables.markdown(
        ["Logits", "Seconds", "MB added", "MB in the process"],
        [
            [
                tables.shape([r["rows"], r["width"]]) + ", streamed" * r["streamed"],
                r["seconds"],
                tables.megabytes(r["added_bytes"]),
                tables.megabytes(r["process_bytes"]),
            ]
            for r in records
        ],
    )
