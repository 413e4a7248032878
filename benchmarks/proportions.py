"""What calibrating on the wrong proportions of classes costs, and what `sample_weight` repairs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record

CPU_ONLY = True
FILE, RARER = "imdb.npz", 10


def proportions(device: torch.device, logits: Path) -> Iterator[Record]:
    if not (logits / FILE).exists():
        return
    with np.load(logits / FILE) as data:
        x, y, *test = (
            torch.from_numpy(data[f"{split}_{part}"])
            for split in ("val", "test")
            for part in ("logits", "labels")
        )
    kept = (y == 0) | ((y == 1).cumsum(0) % RARER == 0)
    weights = (0.5 / y[kept].bincount())[y[kept].long()]
    for name, rows, weight in [
        ("Balanced", slice(None), None),
        (f"{RARER} to 1", kept, None),
        (f"{RARER} to 1, with `sample_weight`", kept, weights),
    ]:
        nll = {}
        for method in ("temperature", "auto"):
            calibrator = oc.fit(x[rows], y[rows], method=method, sample_weight=weight)
            nll[method] = round(oc.metrics.nll(calibrator(test[0]), test[1]), 4)
        yield {"rows": name, "nll": nll}


def proportions_table(records: list[Record]) -> str:
    def cells(nll: dict[str, float]) -> list[str]:
        return [f"**{v:.4f}**" if v == min(nll.values()) else f"{v:.4f}" for v in nll.values()]

    rows = [[record["rows"], *cells(record["nll"])] for record in records]
    return tables.markdown(["Calibration rows", "Temperature scaling", "`oc.fit`"], rows)
