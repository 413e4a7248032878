"""Heads at language-model widths, and a fitted calibrator."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, both_ways, check, forward, race
from benchmarks.rows import lean_formula
from order_calib import backends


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


def heads(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    for shape in [(64, 50257), (16, 262144)]:
        module = oc.nn.OrderInvariant(shape[1], head=32).to(device)
        module.net[-1].reset_parameters()
        x, m, grad = 3 * torch.randn(3, *shape, device=device)
        ours = both_ways(module, [x], grad, list(module.parameters()))
        with backends.use(backends.REFERENCE):
            expected = ours()
        for actual, wanted in zip(ours(), expected, strict=True):
            check("the head", actual, wanted)
        serving = {"ours": forward(module, x), "softmax": lambda x=x: x.softmax(-1)}
        training = {"ours": ours, "eager": both_ways(lean_formula, [x, m], grad)}
        yield {"shape": shape, "forward": race(serving, device, 21), "both": race(training, device)}


def calibrator(device: torch.device, logits: Path) -> Iterator[Record]:
    x, labels = synthetic(25000, 1000)
    fitted, threads = oc.fit(x, labels).to(device), torch.get_num_threads()
    torch.set_num_threads(1)
    for rows in (1, 32, 256, 1024, 10000):
        batch = x[:rows].to(device)
        assert torch.equal(fitted(batch).argmax(1), batch.argmax(1))
        times = race({"ours": forward(fitted, batch)}, device)
        yield {"rows": rows, "weights": fitted.report.weights, "forward": times}
    torch.set_num_threads(threads)


def heads_table(records: list[Record]) -> str:
    return tables.markdown(
        [
            "Shape",
            "Forward",
            "As a multiple of softmax's time",
            "Forward and backward",
            "Full sort, eager",
        ],
        [
            [
                tables.shape(r["shape"]),
                tables.time(r["forward"]["ours"]),
                f"{1 / tables.ratio(r['forward'], 'softmax'):.2f}",
                tables.time(r["both"]["ours"]),
                tables.times(r["both"], "eager"),
            ]
            for r in records
        ],
    )


def calibrator_table(records: list[Record]) -> str:
    return tables.markdown(
        ["Rows a call", *(str(r["rows"]) for r in records)],
        [
            [
                "µs a row",
                *(f"{r['forward']['ours']['seconds'] / r['rows'] * 1e6:.1f}" for r in records),
            ]
        ],
    )
