"""Prints each float32 kernel's registers on each architecture, and fails on a spill or a stack.

`make cost` does that for the kernels that it runs. This takes them all, or the files and the
architectures that are named.
"""

import concurrent.futures
import itertools
import os
import subprocess
import sys
from pathlib import Path

from tools.cost import sass

CSRC = Path(__file__).resolve().parents[1] / "csrc"
ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120")


def compile_kernels(source: Path, architecture: str) -> list[tuple[str, str, int, int]]:
    """Each float32 kernel's name, architecture, registers and bytes of local memory."""
    flags = ["-std=c++17", "-O3", "-DOC_TARGET=cuda", f"-I{CSRC}", f"-arch={architecture}"]
    command = ["nvcc", *flags, "-Xptxas=-v", "-cubin", "-o", os.devnull, str(source)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kernels = []
    for mangled, stack, registers in sass.RESOURCES.findall(report):
        name = sass.short_name(mangled)
        if "<double" not in name:
            kernels.append((f"{source.stem}: {name}", architecture, int(registers), int(stack)))
    return kernels


def main() -> int:
    files = [Path(name) for name in sys.argv[1:] if name not in ARCHITECTURES]
    named = [name for name in sys.argv[1:] if name in ARCHITECTURES]
    jobs = itertools.product(files or CSRC.glob("cuda/*.cu"), named or ARCHITECTURES)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = sorted(itertools.chain(*pool.map(lambda job: compile_kernels(*job), jobs)))
    for name, architecture, registers, local in kernels:
        print(f"{name:64} {architecture} {registers:4} registers {local:4} local bytes")
    spills = [f"{name} on {architecture}" for name, architecture, _, local in kernels if local]
    print("", *(f"SPILLS: {each}" for each in spills), sep="\n")
    print(f"{len(spills)} of {len(kernels)} spill.")
    return int(not kernels or bool(spills))


if __name__ == "__main__":
    sys.exit(main())
