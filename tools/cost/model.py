"""Turns counts into a lower bound on an H100's time: that of the busiest unit of its SMs.

The bound leaves out latency, launches and the time that the memory itself takes.
"""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tools.cost import sass

ELEMENTS = 2**24
LANES = 32
SM_CYCLES_A_SECOND = 132 * 1.755e9
# What an SM takes in a cycle: warp instructions, or for the memory pipe wavefronts, cache lines
# and shuffles.
RATES = {"issue": 4, "alu": 2, "special": 0.5, "memory pipe": 1}
OPCODES = {
    "alu": {
        *("IADD3", "IABS", "LEA", "LOP3", "SHF", "PRMT", "SGXT", "BMSK", "MOV", "CS2R"),
        *("ISETP", "FSETP", "SEL", "FSEL", "PLOP3", "P2R", "R2P"),
        *("IMNMX", "VIMNMX", "VIADDMNMX", "FMNMX"),
    },
    "special": {"MUFU", "F2F", "F2I", "I2F", "FRND", "POPC", "FLO", "BREV"},
}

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
