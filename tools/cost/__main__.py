"""Prints what each CUDA kernel executes, and fails if a case is over its budget or spills.

These are counts from the emulator, and not timings. docs/kernels.md explains them.
"""

import argparse
import concurrent.futures
import ctypes
import fnmatch
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

from order_calib.runtime import backends
from tests.emulator import harness
from tools.cost import model, sass
from tools.cost.workloads import Case, all_cases

Passes = dict[str, list[model.Launch]]

HEADER = """\
For each element: thread instructions, avoidable shared wavefronts, and 32-byte sectors asked for.
In ms for 2^24 elements on an H100: the time of each unit of an SM. "memory" is the one that loads
and stores. A case's bound adds the busiest unit of each pass, and is followed by its budget.
"f 2x" is a kernel that the forward pass launches twice, and "b" the backward pass.
"""
COLUMNS = ("instr", "confl", "sectors", "regs", "occup", "issue", "alu", "special", "memory")
LABEL_WIDTH = 44


def table_line(label: str, cells: Iterable[object]) -> str:
    return f"{label[:LABEL_WIDTH]:{LABEL_WIDTH}}" + "".join(f" {cell:>7}" for cell in cells)


def count(emulator: harness.Emulator, case: Case) -> Passes:
    torch.manual_seed(0)
    passes = {}
    with backends.use(emulator.backend):
        with emulator.counting() as passes["forward"]:
            out = case.call()
        if out.requires_grad:
            with emulator.counting() as passes["backward"]:
                out.backward(torch.randn_like(out))
    return passes


def assemble(launches: list[model.Launch]) -> dict[str, sass.Kernel]:
    names = defaultdict(set)
    for launch in launches:
        names[launch["module"]].add(launch["kernel"])
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        modules = pool.map(sass.assemble, map(ctypes.string_at, names), names.values())
        return {name: kernel for module in modules for name, kernel in module.items()}


def report(case: Case, passes: Passes, kernels: dict[str, sass.Kernel]) -> bool:
    """Prints a line for each kernel of each pass, and returns whether the case is in order."""
    lines, bound, instructions, spills = [], 0.0, 0.0, False
    for title, launches in passes.items():
        works: dict[str, Counter[str]] = defaultdict(Counter)
        for launch in launches:
            works[launch["kernel"]] += model.work(launch, kernels[launch["kernel"]])
        for name, work in works.items():
            own, kernel = [each for each in launches if each["kernel"] == name], kernels[name]
            label = f"  {title[0]} {len(own)}x {sass.short_name(name)}"
            ms = model.milliseconds(work, case.elements)
            cells = [
                f"{work['issue'] * model.LANES / case.elements:.1f}",
                f"{work['conflicts'] / case.elements:.3f}",
                f"{work['sectors'] / case.elements:.2f}",
                kernel.registers,
                f"{model.occupancy(own[0], kernel):.0%}",
                *(f"{ms[unit]:.3f}" for unit in model.RATES),
                *([f"SPILLS {kernel.local_bytes} bytes"] if kernel.local_bytes else []),
            ]
            lines.append(table_line(label, cells))
            spills |= kernel.local_bytes > 0
        total = sum(works.values(), Counter())
        bound += max(model.milliseconds(total, case.elements).values())
        instructions += total["issue"] * model.LANES / case.elements
    verdict = "within" if bound <= case.budget else "OVER"
    print(
        f"{case.name}: {instructions:.0f} instructions, bound {bound:.3f}, {verdict} {case.budget}"
    )
    print(*lines, sep="\n")
    return bound <= case.budget and not spills


def write_listing(path: Path, case: Case, passes: Passes, kernels: dict[str, sass.Kernel]) -> None:
    with path.open("w") as file:
        for launch in (launch for launches in passes.values() for launch in launches):
            print(f"== {sass.short_name(launch['kernel'])}", file=file)
            for runs, block in model.block_runs(launch, kernels[launch["kernel"]]):
                share = runs * model.LANES / case.elements
                file.writelines(f"{share:8.4f} {each.text}\n" for each in block if runs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.cost", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names, or patterns such as 'op-*'")
    parser.add_argument("--kernels", default="build/emulator", help="the emulator's build folder")
    parser.add_argument(
        "--listings", type=Path, help="a folder for each case's SASS, with its runs an element"
    )
    args = parser.parse_args()
    cases = [c for c in all_cases() if any(fnmatch.fnmatch(c.name, name) for name in args.cases)]
    names = [case.name for case in all_cases()]
    if unknown := [name for name in args.cases if not fnmatch.filter(names, name)]:
        parser.error(f"there is no case {unknown[0]}; the cases are {', '.join(names)}")
    if reason := harness.absence(args.kernels):
        print(f"Nothing was counted. {reason}")
        return harness.required()

    emulator = harness.Emulator(harness.load_module(args.kernels))
    try:
        counted = [(case, count(emulator, case)) for case in cases]
    except RuntimeError as error:
        if harness.UNSUPPORTED not in str(error):
            raise
        print(f"Nothing was counted. {error}")
        return harness.required()
    kernels = assemble([each for _, passes in counted for part in passes.values() for each in part])
    print(HEADER, table_line("", COLUMNS), sep="\n")
    verdicts = [report(case, passes, kernels) for case, passes in counted]
    for case, passes in counted if args.listings else []:
        args.listings.mkdir(parents=True, exist_ok=True)
        write_listing(args.listings / f"{case.name}.txt", case, passes, kernels)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
