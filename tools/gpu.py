"""Builds, tests, benchmarks and sanitizes on a GPU, offline, with the torch that is installed.

The whole run has one deadline, and the most valuable stages come first. Each adds its result to
results.json as it ends, beside its own log. A stage that did not get its turn can be named later.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
DEADLINE_SECONDS = 9 * 60
LOG_LINES = 40

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend", "cuda"]
KERNEL_TESTS = ["tests/ops", "tests/nn"]
ASSERT_GPU = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} in {sys.executable} sees no GPU")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)
"""
# Without this, the reference would pass every check and be timed as the kernels.
ASSERT_BACKEND = """
import sys, torch, order_calib as oc
if (name := oc.backend(torch.zeros(1, device="cuda"))) != "cuda":
    sys.exit(f"the GPU's backend is {name!r}, and not the CUDA kernels")
"""


@dataclasses.dataclass(frozen=True)
class Stage:
    commands: list[list[str]]
    most_seconds: float = DEADLINE_SECONDS  # so that one which hangs leaves time for the others
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    optional: bool = False  # the machine may lack or refuse its tool


def build() -> Stage:
    # torch ships pybind11's headers too.
    package = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        sys.exit(f"{PYTHON} has no torch")
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CUDA_FLAGS=-lineinfo",
        f"-DPython_EXECUTABLE={PYTHON}",
        f"-DOC_PYBIND11={Path(package.origin).parent / 'include'}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={BUILD / 'module'}",
    ]
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    return Stage(
        [
            ["cmake", "-S", ".", "-B", str(BUILD), *generator, *options],
            ["cmake", "--build", str(BUILD), "--parallel", str(os.cpu_count())],
            ["cmake", "-E", "copy_directory", str(BUILD / "module"), "order_calib"],
        ],
        # Images often list every architecture there, and this GPU's is enough.
        environment={"TORCH_CUDA_ARCH_LIST": ""},
    )


def stages(output: Path) -> dict[str, Stage]:
    def benchmark(*sections: str) -> list[list[str]]:
        where = ["--device", "cuda", "--output", str(output / "cuda.json")]
        return [[PYTHON, "-m", "benchmarks", *sections, *where]]

    def sanitizer(tool: str, *chosen: str) -> list[list[str]]:
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=2oc4cuda"]
        # torch makes calls that it expects to fail, and those are no faults of ours.
        options += ["--report-api-errors", "no"]
        tests = [*PYTEST, *KERNEL_TESTS, "--quick", "--cases", "10", *chosen]
        return [["compute-sanitizer", *options, *tests]]

    # Or an overrun would land inside torch's own pool, unseen.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    races = "reference or stable_sort or repeat"
    return {
        "check": Stage([[PYTHON, "-m", "order_calib", "check"]], 60),
        "headline": Stage(benchmark("headline"), 180),
        "modules": Stage(benchmark("modules", "training_step"), 180),
        "device": Stage([[*PYTEST, "tests/gpu"]], 180),
        "calls": Stage(benchmark("small_calls", "elementwise", "calibrator"), 120),
        "test": Stage([[*PYTEST, *KERNEL_TESTS]]),
        "memcheck": Stage(sanitizer("memcheck"), environment=uncached, optional=True),
        "benchmark": Stage(benchmark("heads", "diagonal", "integration")),
        "racecheck": Stage(sanitizer("racecheck", "-k", races), optional=True),
        "sweep": Stage(benchmark("sweep")),
    }


def call(command: list[str], environment: dict[str, str], log: IO[str], seconds: float) -> int:
    """Runs a command, and leaves none of its processes behind."""
    variables = os.environ | {"PYTHONUNBUFFERED": "1"} | environment
    process = subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True
    )
    try:
        return process.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(stage: Stage, log: Path, deadline: float) -> str:
    deadline = min(deadline, time.monotonic() + stage.most_seconds)
    with log.open("w") as file:
        for command in stage.commands:
            if time.monotonic() >= deadline:
                return "unfinished: no time was left"
            if not shutil.which(command[0]):
                return f"{'not run' if stage.optional else 'failed'}: there is no {command[0]}"
            try:
                status = call(command, stage.environment, file, deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                return "unfinished: its time ran out"
            if status:
                refused = stage.optional and "Device not supported" in read(log)
                return "not run: the sanitizer refused the device" if refused else "failed"
    return "passed"


def read(log: Path) -> str:
    return log.read_text(errors="replace")


def run_all(
    required: dict[str, Stage], chosen: dict[str, Stage], output: Path, seconds: float
) -> int:
    """Returns 0 if all that could run passed, 1 if a stage failed, and 2 if time ran out."""
    deadline = time.monotonic() + seconds
    output.mkdir(parents=True, exist_ok=True)
    path = output / "results.json"
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    # An earlier run's success must not stand for a stage that this one does not reach.
    everything = required | chosen
    results |= {name: {"outcome": "unfinished: not reached"} for name in everything}
    path.write_text(json.dumps(results, indent=1))
    for name, stage in everything.items():
        start, log = time.monotonic(), output / f"{name}.log"
        outcome = run(stage, log, deadline)
        ending = read(log).splitlines()[-LOG_LINES:]
        seconds = round(time.monotonic() - start)
        results[name] = {"outcome": outcome, "seconds": seconds, "log": ending}
        path.write_text(json.dumps(results, indent=1))
        print(*ending, f"{name}: {outcome}", sep="\n", flush=True)
        if name in required and outcome != "passed":
            break
    kinds = {results[name]["outcome"].partition(":")[0] for name in everything}
    return 1 if "failed" in kinds else 2 if "unfinished" in kinds else 0


def exit_on_termination() -> None:
    """Unwinds, so that `call` ends its children."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> int:
    names = list(stages(BUILD))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"of {', '.join(names)}; the default is all but the last"
    )
    parser.add_argument("--output", type=Path, default=BUILD / "results", help="a folder")
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEADLINE_SECONDS,
        help="the deadline (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"there is no stage {unknown.pop()}; the stages are {', '.join(names)}")
    output = args.output.resolve()
    required = {
        "gpu": Stage([[PYTHON, "-c", ASSERT_GPU]]),
        "build": build(),
        "backend": Stage([[PYTHON, "-c", ASSERT_BACKEND]]),
    }
    chosen = {name: stages(output)[name] for name in args.stages or names[:-1]}
    exit_on_termination()
    return run_all(required, chosen, output, args.seconds)


if __name__ == "__main__":
    sys.exit(main())
