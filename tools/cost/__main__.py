"""Prints what each CUDA kernel executes, and fails if a case is over its budget or spills.

These are counts from the emulator, and not timings. docs/kernels.md explains them.
"""

import argparse
import fnmatch
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tests.emulator import harness
from tools.cost import counting, model, sass
from tools.cost.counting import Counted, Kernels
from tools.cost.workloads import all_cases

HEADER = """\
For each element: thread instructions, avoidable shared wavefronts, and 32-byte sectors asked for.
In ms for 2^24 elements on an H100: the time of each unit of an SM, where "memory" is the one that
loads and stores. A case's bound adds the busiest unit of each pass, and is followed by its budget.
The last two columns are for a batch of full size: the warps on an SM, and the estimate.
"f 2x" is a kernel that the forward pass launches twice there, and "b" the backward pass.
"""
COLUMNS = ("instr", "confl", "sectors", "regs", "issue", "alu", "special", "tensor", "memory")
FULL_SIZE_COLUMNS = ("warps", "estim")
LABEL_WIDTH = 40


def table_line(label: str, cells: Iterable[object]) -> str:
    return f"{label[:LABEL_WIDTH]:{LABEL_WIDTH}}" + "".join(f" {cell:>7}" for cell in cells)


def kernel_lines(counted: Counted, title: str, kernels: Kernels) -> Iterator[str]:
    works, elements = counted.works(title, kernels), counted.case.elements
    for name, estimate in counted.estimates(title, kernels).items():
        work, kernel = works[name], kernels[name]
        launches = [each for each in counted.full[title] if each["kernel"] == name]
        cells = [
            f"{work['issue'] * model.LANES / elements:.1f}",
            f"{work['conflicts'] / elements:.3f}",
            f"{work['sectors'] / elements:.2f}",
            kernel.registers,
            *(f"{ms:.3f}" for ms in model.milliseconds(work, elements).values()),
            f"{model.resident_warps(launches[0], kernel):.0f}",
            f"{estimate:.3f}",
        ]
        yield table_line(f"  {title[0]} {len(launches)}x {sass.short_name(name)}", cells)


def report(counted: Counted, kernels: Kernels) -> bool:
    """Prints a case and each of its kernels, and returns whether it is in budget."""
    case = counted.case
    totals = [sum(counted.works(title, kernels).values(), Counter()) for title in counted.small]
    bound = sum(max(model.milliseconds(total, case.elements).values()) for total in totals)
    instructions = sum(total["issue"] for total in totals) * model.LANES / case.elements
    verdict = "within" if bound <= case.budget else "OVER"
    print(
        f"{case.name}: {instructions:.0f} instructions, bound {bound:.3f}, {verdict} "
        f"{case.budget}, estimate {counted.estimate(kernels):.3f}"
    )
    for title in counted.small:
        print(*kernel_lines(counted, title, kernels), sep="\n")
    return bound <= case.budget


def write_listing(folder: Path, counted: Counted, kernels: Kernels) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{counted.case.name}.txt").open("w") as file:
        for launch in (launch for launches in counted.small.values() for launch in launches):
            print(f"== {sass.short_name(launch['kernel'])}", file=file)
            for runs, block in model.block_runs(launch, kernels[launch["kernel"]]):
                share = runs * model.LANES / counted.case.elements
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
        counted = [counting.count(emulator, case) for case in cases]
    except RuntimeError as error:
        if harness.UNSUPPORTED not in str(error):
            raise
        print(f"Nothing was counted. {error}")
        return harness.required()
    kernels = counting.assemble(counted)
    print(HEADER, table_line("", (*COLUMNS, *FULL_SIZE_COLUMNS)), sep="\n")
    verdicts = [report(each, kernels) for each in counted]
    spills = {name: kernel.local_bytes for name, kernel in kernels.items() if kernel.local_bytes}
    for name, size in spills.items():
        print(f"{sass.short_name(name)} SPILLS {size} bytes")
    if args.listings:
        for each in counted:
            write_listing(args.listings, each, kernels)
    return bool(spills) or not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
