"""The order-preserving op and its two halves, against the lean formula."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, both_ways, check, compiled, forward, race
from order_calib.runtime import backends

HEADLINE = [(65536, 10), (8192, 100), (1024, 1000), (16, 50257)]
# Among these are the widths just above each kernel's limit, where padding costs most.
WIDTHS = [2, 5, 17, 33, 65, 129, 257, 1025, 2049, 4096, 4097, 16385, 262144]
SMALL = [(1, 2), (32, 10), (1, 100), (32, 100), (1, 1000), (1, 50257)]
SEGMENTATION = [(4, 21, 128, 128), (2, 150, 64, 64)]


@dataclasses.dataclass
class Case:
    group: str
    shape: tuple[int, ...]
    dim: int = -1
    dtype: str = "float32"
    values: str = "random"
    op: str = "order_preserving"


def lean_sort(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return x.float().sort(dim, descending=True)


def lean_unsort(y: Tensor, indices: Tensor, m: Tensor, dim: int) -> Tensor:
    slopes, offset = m.split(m.shape[dim] - 1, dim)
    steps = torch.cat([offset, y.diff(dim=dim) * slopes], dim)
    return torch.empty_like(steps).scatter_(dim, indices, steps.cumsum(dim))


def lean_formula(x: Tensor, m: Tensor, dim: int = -1) -> Tensor:
    """One sort, gaps times m, a cumulative sum and a scatter. It does not keep strict order."""
    return lean_unsort(*lean_sort(x, dim), m, dim)


def _sized(width: int, device: torch.device) -> tuple[int, int]:
    return -(-(2**24 if device.type == "cuda" else 2**20) // width), width


def _main_shapes(device: torch.device) -> list[tuple[int, int]]:
    on_gpu = [_sized(width, device) for width in (10, 100, 1000, 4096, 50257)]
    return on_gpu if device.type == "cuda" else HEADLINE


def headline(device: torch.device, logits: Path) -> Iterator[Record]:
    for shape in _main_shapes(device):
        yield run(Case("headline", shape), device)


def sweep(device: torch.device, logits: Path) -> Iterator[Record]:
    shapes = _main_shapes(device)
    cases = [Case("widths", _sized(width, device)) for width in WIDTHS]
    cases += [Case("small", shape) for shape in SMALL]
    cases += [Case("layouts", shape, dim=1) for shape in SEGMENTATION]
    cases += [Case("inputs", shape, dtype="bfloat16") for shape in shapes]
    cases += [Case("inputs", shape, values="ties") for shape in shapes]
    cases += [
        Case("halves", shape, op=op) for op in ("sort", "cumsum_unsort") for shape in shapes[::2]
    ]
    for case in cases:
        yield run(case, device)
    for path in sorted(logits.glob("*.npz"))[2::2]:
        with np.load(path) as arrays:
            x = torch.from_numpy(arrays.get("test_logits", arrays.get("test_probs")))
        yield run(Case("inputs", tuple(x.shape), values=path.stem), device, x)


def inputs(
    case: Case, device: torch.device, x: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    x = 3 * torch.randn(case.shape) if x is None else x
    x = (x.round() if case.values == "ties" else x).to(device, getattr(torch, case.dtype))
    return x, torch.rand(case.shape, device=device) + 0.5, torch.randn(case.shape, device=device)


def run(case: Case, device: torch.device, x: Tensor | None = None) -> Record:
    x, m, grad = inputs(case, device, x)
    dim, arguments = case.dim, [x, m]
    ours, lean = (
        functools.partial(oc.order_preserving, dim=dim),
        functools.partial(lean_formula, dim=dim),
    )
    if case.op == "sort":
        arguments = [x]
        ours, lean = (lambda x: oc.sort(x, dim=dim)[0]), (lambda x: lean_sort(x, dim)[0])
    elif case.op == "cumsum_unsort":
        arguments[0], indices = oc.sort(x, dim=dim)
        ours = lambda y, m: oc.cumsum_unsort(y, indices, m, dim=dim)  # noqa: E731
        lean = lambda y, m: lean_unsort(y, indices, m, dim)  # noqa: E731

    functions = {"ours": ours, "eager": lean, "compiled": compiled(lean)}
    training = {name: both_ways(f, arguments, grad) for name, f in functions.items()}
    with backends.use(backends.REFERENCE):
        expected = training["ours"]()
    for name, call in training.items():
        for i, (actual, wanted) in enumerate(zip(call(), expected, strict=True)):
            # torch.sort is not stable unless asked, so at ties its gradient for x is another one.
            if name == "ours" or i != 1:
                check(name, actual, wanted, 1e-2 if i else 1e-3)

    serving = {name: forward(f, *arguments) for name, f in functions.items()}
    # A copy of as many bytes as the two passes must move: x, m and the result, then five more.
    source = torch.empty(4, *case.shape, device=device).normal_()
    training["copy"] = functools.partial(torch.empty_like(source).copy_, source)
    if device.type == "cpu":
        training["numpy.argsort"] = functools.partial(np.argsort, x.float().numpy(), dim)
        for backend in backends.available()[1:] if case.group == "headline" else []:
            if backend.name == "cpu-avx2":
                training["avx2"] = backends.use(backend)(training["ours"])
    return dataclasses.asdict(case) | {
        "forward": race(serving, device),
        "both": race(training, device),
    }


def scaling(device: torch.device, logits: Path) -> Iterator[Record]:
    """Our own cost, at ten times the rows or the width, and on one thread against all."""

    def call(shape: tuple[int, int]) -> object:
        x, m, grad = inputs(Case("", shape), device)
        return both_ways(oc.order_preserving, [x, m], grad)

    pairs = [((10**7 // width, width), (10**8 // width, width)) for width in (10, 1000)]
    pairs += [((64, width), (64, 10 * width)) for width in (1000, 10_000, 100_000)]
    for small, large in pairs:
        times = race({"small": call(small), "large": call(large)}, device, rounds=5)
        yield {"group": "size", "small": small, "large": large, "both": times}

    threads = os.cpu_count() or 1
    for shape in HEADLINE if device.type == "cpu" and threads > 1 else []:
        step = call(shape)
        calls = {
            str(n): lambda n=n, step=step: (torch.set_num_threads(n), step()) for n in (1, threads)
        }
        yield {"group": "threads", "shape": shape, "both": race(calls, device, rounds=21)}


def case_name(record: Record) -> str:
    usual = {"dim": -1, "dtype": "float32", "values": "random", "op": "order_preserving"}
    unusual = [
        f"dim={record[k]}" if k == "dim" else record[k] for k, v in usual.items() if record[k] != v
    ]
    return ", ".join([tables.shape(record["shape"]), *unusual])


def sweep_table(records: list[Record]) -> str:
    rows = [
        [
            case_name(r),
            tables.times(r["both"], "eager", "compiled"),
            tables.times(r["both"], "copy"),
        ]
        for r in records
    ]
    return tables.markdown(["Case", "The faster baseline", "copy"], rows)


def _in_full(records: list[Record]) -> str:
    others = ("eager", "compiled", "numpy.argsort", "copy")
    return tables.markdown(
        ["Case", "Ours", *others, "Forward alone", "Peak MB, ours / eager"],
        [
            [
                case_name(r),
                tables.time(r["both"]["ours"]),
                *(tables.times(r["both"], name) for name in others),
                tables.times(r["forward"], "eager", "compiled"),
                tables.megabytes(*(r["both"][name]["peak_bytes"] for name in ("ours", "eager"))),
            ]
            for r in records
        ],
    )


def headline_table(records: list[Record]) -> str:
    def against_the_best(kernels: str) -> list[str]:
        races = [r["both"] | {"ours": r["both"][kernels]} for r in records]
        ratios = [tables.ratio(each, "eager", "compiled") for each in races]
        return [f"{ratio:.1f}×" for ratio in (*ratios, statistics.geometric_mean(ratios))]

    titles = {"ours": "Default kernels", "avx2": "AVX2 kernels"}
    rows = [[titles[key], *against_the_best(key)] for key in records[0]["both"] if key in titles]
    header = ["Against the faster baseline", *map(case_name, records), "Geometric mean"]
    summary = tables.markdown(header, rows)
    return f"{_in_full(records)}\n\n{summary}"


def scaling_table(records: list[Record]) -> str:
    rows = []
    for r in records:
        first, second = r["both"].values()
        name = (
            f"{tables.shape(r['small'])} to {tables.shape(r['large'])}"
            if "small" in r
            else f"{tables.shape(r['shape'])}, {' to '.join(r['both'])} threads"
        )
        time, memory = (second[key] / first[key] for key in ("seconds", "peak_bytes"))
        rows.append(
            [name, f"{time:.1f}×" if "small" in r else f"{1 / time:.2f}× faster", f"{memory:.1f}×"]
        )
    return tables.markdown(["Change", "Time", "Peak memory"], rows)
