"""Turns counts into two figures for an H100, both in milliseconds for 2²⁴ elements.

The bound is the time of the busiest unit of its SMs. The estimate also has the time of the memory,
and of waiting where a launch leaves an SM few warps. docs/kernels.md holds it against timings.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tools.cost import sass

ELEMENTS = 2**24
LANES = 32
SMS = 132
SM_CYCLES_A_SECOND = SMS * 1.755e9
# What an SM takes in a cycle: warp instructions, or for the memory pipe wavefronts, cache lines
# and shuffles.
RATES = {"issue": 4, "alu": 2, "special": 0.5, "tensor": 0.5, "memory pipe": 1}
OPCODES = {
    "alu": {
        *("IADD3", "IABS", "LEA", "LOP3", "SHF", "PRMT", "SGXT", "BMSK", "MOV", "CS2R"),
        *("ISETP", "FSETP", "SEL", "FSEL", "PLOP3", "P2R", "R2P"),
        *("IMNMX", "VIMNMX", "VIADDMNMX", "FMNMX"),
    },
    "special": {"MUFU", "F2F", "F2I", "I2F", "FRND", "POPC", "FLO", "BREV"},
    "tensor": {"HMMA"},
}

BYTES_A_SECOND, SECTOR_BYTES = 3e12, 32
# With fewer warps than this, an SM idles in proportion. It was fitted to the timings.
BUSY_WARPS = 30
# What cuBLAS reaches in float32 on a network's narrow matrices, at under half of the card's peak.
CUBLAS_FLOPS_A_SECOND = 30e12
# What the reference's `integrate` took beside its layers, for hidden widths of 10, 50 and 64 alike.
# That was 23 ms in float32, spent on moving memory.
QUADRATURE_MILLISECONDS_A_BYTE = 23 / 4

# An SM's limits, and the units in which it hands out registers and shared memory.
MAX_WARPS, MAX_BLOCKS, REGISTERS, SHARED_BYTES = 64, 32, 65536, 228 * 1024
QUARTERS, REGISTER_UNIT, RESERVED_SHARED_BYTES = 4, 8, 1024

# As the emulator reports it: see report_counts in tests/emulator/runtime.cpp.
Launch = dict[str, Any]


def block_runs(launch: Launch, kernel: sass.Kernel) -> Iterator[tuple[int, list[sass.Instruction]]]:
    """How often warps ran each block of machine code: as often as the median PTX line behind it."""
    runs = {line: count for line, _, count, *_ in launch["lines"]}
    for block in kernel.blocks:
        # A predicated instruction may come from a branch that the PTX skipped.
        certain = [each for each in block if not each.predicated] or block
        yield statistics.median_low(runs.get(each.ptx_line, 0) for each in certain), block


def work(launch: Launch, kernel: sass.Kernel) -> Counter[str]:
    """The work of each unit in RATES, with "conflicts" and "sectors"."""
    total: Counter[str] = Counter()
    for _, opcode, runs, wavefronts, conflicts, sectors, cache_lines in launch["lines"]:
        total["memory pipe"] += wavefronts + cache_lines + (runs if opcode == "shfl" else 0)
        total.update(conflicts=conflicts, sectors=sectors)
    for runs, block in block_runs(launch, kernel):
        total["issue"] += runs * len(block)
        for unit, opcodes in OPCODES.items():
            total[unit] += runs * sum(each.opcode in opcodes for each in block)
    return total


def milliseconds(total: Counter[str], elements: int) -> dict[str, float]:
    """Each unit's time, scaled to ELEMENTS."""
    scale = ELEMENTS / elements / SM_CYCLES_A_SECOND * 1e3
    return {unit: total[unit] / rate * scale for unit, rate in RATES.items()}


def estimate(launch: Launch, kernel: sass.Kernel, elements: int) -> float:
    """The time of a launch at full size, of which only some blocks ran.

    Computing and moving overlap in part, so their times add up as the sides of a right angle do.
    """
    total = work(launch, kernel)
    computing = max(milliseconds(total, elements).values())
    computing *= max(1, BUSY_WARPS / resident_warps(launch, kernel))
    moving = total["sectors"] * SECTOR_BYTES / BYTES_A_SECOND * ELEMENTS / elements * 1e3
    return math.hypot(computing, moving) * launch["blocks"] / launch["blocks_run"]


def perceptron_estimate(widths: Sequence[int], itemsize: int = 4) -> float:
    """PyTorch's time for both passes of a ReLU perceptron, on rows of `widths[0]` elements."""
    layers = list(itertools.pairwise(widths))
    flops = 3 * sum(2 * inputs * outputs for inputs, outputs in layers)
    # Each layer has three products, and a sum for its bias. A ReLU moves two values forward and
    # three backward.
    values = sum(3 * (inputs + outputs) + outputs for inputs, outputs in layers)
    values += 5 * sum(widths[1:-1])
    seconds = flops / CUBLAS_FLOPS_A_SECOND + itemsize * values / BYTES_A_SECOND
    return seconds * ELEMENTS / widths[0] * 1e3


def quadrature_estimate(hidden: Sequence[int], itemsize: int = 4) -> float:
    """The same for each node of the reference's `integrate`, with one feature of context."""
    inputs = 2
    # It takes a layer's three products, and the first of them again.
    layers = inputs * perceptron_estimate((inputs, *hidden, 1), itemsize) * 4 / 3
    return layers + QUADRATURE_MILLISECONDS_A_BYTE * itemsize


def resident_warps(launch: Launch, kernel: sass.Kernel) -> float:
    """The warps on an SM: as many as fit, or as the grid has for it."""
    in_grid = launch["blocks"] * math.ceil(launch["threads"] / LANES)
    return min(occupancy(launch, kernel) * MAX_WARPS, in_grid / SMS)


def occupancy(launch: Launch, kernel: sass.Kernel) -> float:
    """The share of an SM's warps that can be resident."""
    warps = -(-launch["threads"] // LANES)
    registers = -(-kernel.registers // REGISTER_UNIT) * REGISTER_UNIT
    blocks = min(
        MAX_BLOCKS,
        MAX_WARPS // warps,
        REGISTERS // QUARTERS // (registers * LANES) * QUARTERS // warps,
        SHARED_BYTES // (launch["shared_bytes"] + RESERVED_SHARED_BYTES),
    )
    return blocks * warps / MAX_WARPS
