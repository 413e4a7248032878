"""The command on a large table."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, check
from benchmarks.serving import synthetic
from order_calib.cli.main import main

CPU_ONLY = True
_ROWS, _CLASSES, _FITTED_ROWS, _ROUNDS = 10**6, 10, 5000, 2


def apply(device: torch.device, logits: Path) -> Iterator[Record]:
    """`order-calib apply` from CSV to CSV, against pandas reading and writing the same file."""
    x, labels = synthetic(_ROWS, _CLASSES)
    calibrator = oc.fit(x[:_FITTED_ROWS], labels[:_FITTED_ROWS])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        saved, source, ours, theirs = (f"{folder}/{n}" for n in ("fit", "a.csv", "b.csv", "c.csv"))
        oc.save(calibrator, saved)
        pd.DataFrame(x).add_prefix("logit_").assign(label=labels).to_csv(source, index=False)
        calls = {
            "ours": lambda: main(["apply", saved, source, "-o", ours]),
            "pandas": lambda: pd.read_csv(source).to_csv(theirs, index=False),
        }
        least = dict.fromkeys(calls, float("inf"))
        for name in list(calls) * _ROUNDS:
            start = time.process_time()
            calls[name]()
            least[name] = min(least[name], time.process_time() - start)
        written = torch.tensor(pd.read_csv(ours).to_numpy()[:, :_CLASSES])
    check("apply", written, calibrator(x))
    yield {"shape": [_ROWS, _CLASSES], "cpu_seconds": {n: round(s, 2) for n, s in least.items()}}


def apply_table(records: list[Record]) -> str:
    rows = [
        [tables.shape(r["shape"]), *(f"{seconds:.1f} s" for seconds in r["cpu_seconds"].values())]
        for r in records
    ]
    return tables.markdown(["Rows × classes", "`apply`", "pandas, reading and writing"], rows)
