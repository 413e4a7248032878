"""Calls so small that Python and the launches are their cost, and the cost of the import."""

import compileall
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, both_ways, check, forward, race
from benchmarks.modules import LeanModule, random_module
from benchmarks.rows import lean_formula
from benchmarks.serving import synthetic
from order_calib.runtime import backends

SHAPES = [(1, 10), (32, 10), (32, 100)]
_ELEMENTWISE_SHAPES = [(128, 100), (4096, 1000)]
_FITTED_ROWS = 2000
_IMPORTS = 7
_TIMED_IMPORT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import order_calib
print((time.perf_counter() - start) / (middle - start))
"""


def small_calls(device: torch.device, logits: Path) -> Iterator[Record]:
    """A calibrator's eager rival is the same map on the reference."""
    for shape in SHAPES:
        x, m, grad = torch.rand(3, *shape, device=device)
        module = random_module(oc.nn.OrderInvariant, shape[1], device)
        fitted = oc.fit(*synthetic(_FITTED_ROWS, shape[1])).to(device)
        cases = {
            "order_preserving": ([x, m], oc.order_preserving, lean_formula),
            "OrderInvariant": ([x], module, LeanModule(module)),
            "Calibrator": ([x], fitted, backends.use(backends.REFERENCE)(fitted.forward)),
        }
        for name, (inputs, ours, eager) in cases.items():
            check(name, ours(*inputs), eager(*inputs))
            contenders = {"ours": ours, "eager": eager}
            serving = {n: forward(f, *inputs) for n, f in contenders.items()}
            training = {
                n: both_ways(f, inputs, grad, list(f.parameters()) if ours is module else [])
                for n, f in contenders.items()
            }
            times = {"forward": race(serving, device), "both": race(training, device)}
            yield {"call": name, "shape": shape, **times}


def small_calls_table(records: list[Record]) -> str:
    return tables.markdown(
        ["Call", "Shape", "Forward", "eager", "Forward and backward", "eager"],
        [
            [
                f"`{r['call']}`",
                tables.shape(r["shape"]),
                tables.time(r["forward"]["ours"]),
                tables.times(r["forward"], "eager"),
                tables.time(r["both"]["ours"]),
                tables.times(r["both"], "eager"),
            ]
            for r in records
        ],
    )


def elementwise(device: torch.device, logits: Path) -> Iterator[Record]:
    """The modules that map each logit alone, against a division by a parameter."""
    temperature = torch.nn.Parameter(torch.ones(1, device=device))
    modules = {kind.__name__: kind().to(device) for kind in (oc.nn.Temperature, oc.nn.Diagonal)}
    for shape in _ELEMENTWISE_SHAPES:
        x, grad = 3 * torch.randn(2, *shape, device=device)
        calls = {"divide": both_ways(lambda x: x / temperature, [x], grad, [temperature])}
        for name, module in modules.items():
            check(name, module(x), x)
            calls[name] = both_ways(module, [x], grad, list(module.parameters()))
        yield {"shape": shape, "both": race(calls, device, rounds=21)}


def elementwise_table(records: list[Record]) -> str:
    def cell(timings: Record, name: str) -> str:
        multiple = timings[name]["seconds"] / timings["divide"]["seconds"]
        return f"{multiple:.2f} ({tables.time(timings[name])})"

    names = ["Temperature", "Diagonal"]
    rows = [[tables.shape(r["shape"]), *(cell(r["both"], name) for name in names)] for r in records]
    return tables.markdown(["Shape", *(f"`{name}`" for name in names)], rows)


def import_time(device: torch.device, logits: Path) -> Iterator[Record]:
    # pip has compiled torch, and would compile an installed copy of this package.
    compileall.compile_dir(Path(oc.__file__).parent, quiet=1)
    command = [sys.executable, "-c", _TIMED_IMPORT]
    ratios = [float(subprocess.check_output(command)) for _ in range(_IMPORTS)]
    yield {"ratio": round(statistics.median(ratios), 3)}


def import_time_table(records: list[Record]) -> str:
    return f"`import order_calib` takes {records[0]['ratio']:.2f} times as long as `import torch`."
