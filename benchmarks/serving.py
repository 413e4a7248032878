"""A fitted calibrator."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, both_ways, check, race
from order_calib.runtime import backends

_FITTED_ROWS = {10: 5000, 100: 5000, 1000: 20000, 50257: 2000}
_SERVED_ROWS = (1, 32, 1000)
# The width and the keywords of each other kind of fit.
_OTHERS: dict[str, tuple[int, dict[str, Any]]] = {
    "Two columns": (2, {}),
    "Temperature, 100 classes": (100, {"method": "temperature"}),
    "`keep_predictions=False`, 100 classes": (100, {"keep_predictions": False, "guard": False}),
    "The paper's OI, 10 classes": (10, {"method": "oi", "hidden": (50, 50), "guard": False}),
}
_OTHER_ROWS, _GRADIENT_SHAPE = (1, 32, 2000), (4000, 100)


def synthetic(
    rows: int, width: int, seed: int = 0, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Logits with labels, miscalibrated by value, by rank and by class."""
    generator = torch.Generator().manual_seed(seed)
    x, labels = out or (torch.empty(rows, width), torch.empty(rows, dtype=torch.int64))
    for part, answers in zip(*(t.split(max(1, 2**20 // width)) for t in (x, labels)), strict=True):
        part.normal_(0, 3, generator=generator)
        answers.copy_(
            torch.searchsorted(
                part.softmax(1).cumsum(1), torch.rand(len(part), 1, generator=generator)
            )[:, 0]
        )
        values, indices = part.topk(2)
        part += 0.5 * (part - 6).relu()
        part.scatter_add_(
            1, indices[:, :1], (values[:, :1] - values[:, 1:]) * (0.5 + indices[:, :1] % 2)
        )
    return x, labels.clamp_(max=width - 1)


def calibrator(device: torch.device, logits: Path) -> Iterator[Record]:
    """The default fit's `predict_proba`, on each instruction set that has vectors of its own."""
    kernels = [
        b
        for b in backends.available()
        if b.device_type == device.type and b.name not in ("cpu", "reference")
    ]
    for width, fitted_rows in _FITTED_ROWS.items():
        x, labels = synthetic(fitted_rows, width)
        fitted = oc.fit(x, labels).to(device)
        for backend, rows in itertools.product(kernels or backends.available()[:1], _SERVED_ROWS):
            batch, temperature = x[:rows].to(device), fitted.report.temperature
            with backends.use(backends.REFERENCE):
                expected = fitted.predict_proba(batch)
            calls = {
                "ours": lambda fitted=fitted, batch=batch: fitted.predict_proba(batch),
                "softmax": lambda batch=batch, t=temperature: torch.softmax(batch / t, -1),
            }
            with backends.use(backend):
                check("the calibrator", calls["ours"](), expected)
                times = race(calls, device)
            yield {"width": width, "rows": rows, "backend": backend.name, "forward": times}


def calibrator_table(records: list[Record]) -> str:
    cells: dict[tuple[int, str], list[str]] = {}
    for r in records:
        cell = (
            f"{1 / tables.ratio(r['forward'], 'softmax'):.1f} ({tables.time(r['forward']['ours'])})"
        )
        cells.setdefault((r["width"], f"`{r['backend']}`"), []).append(cell)
    header = ["Classes", "Backend", *(f"{rows} row{'s' * (rows > 1)}" for rows in _SERVED_ROWS)]
    return tables.markdown(header, [[*key, *row] for key, row in cells.items()])


def other_calibrators(device: torch.device, logits: Path) -> Iterator[Record]:
    for name, (width, options) in _OTHERS.items():
        x, labels = synthetic(max(_OTHER_ROWS), width)
        fitted = oc.fit(x, labels, **options).to(device)
        for batch in (x[:rows].to(device) for rows in _OTHER_ROWS):
            calls = {
                "ours": lambda fitted=fitted, batch=batch: fitted.predict_proba(batch),
                "softmax": lambda batch=batch: torch.softmax(batch / 1.5, -1),
            }
            yield {"fit": name, "rows": len(batch), "forward": race(calls, device)}
    x, labels = synthetic(*_GRADIENT_SHAPE)
    contenders = {"ours": oc.fit(x, labels).to(device), "softmax": lambda x: x.log_softmax(-1)}
    grad = torch.randn_like(x, device=device)
    calls = {name: both_ways(f, [x.to(device)], grad) for name, f in contenders.items()}
    yield {"both": race(calls, device)}


def other_calibrators_table(records: list[Record]) -> str:
    cells: dict[str, list[str]] = {}
    for r in records[:-1]:
        cells.setdefault(r["fit"], []).append(f"{1 / tables.ratio(r['forward'], 'softmax'):.1f}")
    header = ["Rows", *map(str, _OTHER_ROWS)]
    return (
        tables.markdown(header, [[name, *row] for name, row in cells.items()])
        + f"\n\nForward and backward through a frozen default, at {tables.shape(_GRADIENT_SHAPE)}, "
        f"take {1 / tables.ratio(records[-1]['both'], 'softmax'):.1f} times `log_softmax`."
    )
