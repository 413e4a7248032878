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

_STREAMED_ROWS, _VOCABULARY, _BATCH = 20000, 50257, 250


def _memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _fit(rows: int, width: int, streamed: bool) -> Record:
    x, labels = synthetic(_BATCH if streamed else rows, width)
    making = 0.0

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        nonlocal making
        for seed in range(rows // _BATCH):
            start = time.perf_counter()
            synthetic(_BATCH, width, seed, out=(x, labels))
            making += time.perf_counter() - start
            yield x, labels.clone()

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _memory("VmRSS"), time.perf_counter()
    oc.fit(batches()) if streamed else oc.fit(x, labels)
    seconds = round(time.perf_counter() - start - making, 2)
    memory = {"added_bytes": _memory("VmHWM") - before, "process_bytes": _memory("VmHWM")}
    return {"rows": rows, "width": width, "streamed": streamed, "seconds": seconds} | memory


def fit_cost(device: torch.device, logits: Path) -> Iterator[Record]:
    cases = [(5000, 100, False), (50000, 100, False), (25000, 1000, False), (250000, 1000, False)]
    for case in [*cases, (_STREAMED_ROWS, _VOCABULARY, True)]:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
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
