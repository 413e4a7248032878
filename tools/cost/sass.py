"""What ptxas makes of a kernel, with the PTX line behind each machine instruction."""

import dataclasses
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

ARCHITECTURE = "sm_90"
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+((@!?U?P\w+\s+)?(\w+)[^;]*)")
_LEAVING = ("BRA", "EXIT", "CALL")
_PTX_LINE = re.compile(r"\s*//## .* line (\d+)")
RESOURCES = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    predicated: bool
    ptx_line: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    registers: int
    local_bytes: int  # of spills and other stack
    blocks: list[list[Instruction]]  # with no branch in or out but at their ends


def short_name(mangled: str) -> str:
    name = subprocess.check_output(["c++filt", "-p", mangled], text=True).strip()
    return re.sub(r"oc::(cuda::)?|\(anonymous namespace\)::", "", name)


def assemble(ptx: bytes, names: set[str]) -> dict[str, Kernel]:
    """Compiles the kernels of these mangled names."""
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    nvdisasm = next(packaged, None) or shutil.which("nvdisasm") or "nvdisasm"
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_bytes(ptx)
        options = [f"-arch={ARCHITECTURE}", "-lineinfo", "-v", f"--entry={','.join(names)}"]
        report = subprocess.run(
            ["ptxas", *options, source, "-o", binary], capture_output=True, text=True, check=True
        ).stderr
        listing = subprocess.check_output([nvdisasm, "-c", "-gp", binary], text=True)
    code = dict(part.split(":\n", 1) for part in listing.split("\n.text.")[1:])
    return {
        name: Kernel(int(registers), int(stack), _basic_blocks(code[name]))
        for name, stack, registers in RESOURCES.findall(report)
    }


def _basic_blocks(listing: str) -> list[list[Instruction]]:
    blocks: list[list[Instruction]] = [[]]
    ptx_line = 0
    for text in listing.splitlines():
        if text.startswith("$"):  # subroutines follow, for the rare paths of a division
            break
        if found := _PTX_LINE.match(text):
            ptx_line = int(found[1])
        elif found := _INSTRUCTION.match(text):
            blocks[-1].append(Instruction(found[1], found[3], bool(found[2]), ptx_line))
        if text.startswith(".L_") or (blocks[-1] and blocks[-1][-1].opcode in _LEAVING):
            blocks.append([])
    # ptxas adds a copy of each shuffle for a warp that has diverged, and ours never have.
    return [b for b in blocks if b and not any("COLLECTIVE" in each.text for each in b)]
