"""Builds, tests, sanitizes and benchmarks on a GPU, offline, with the torch that is installed.

Each stage can run alone. It adds its result to results.json as it ends, beside its own log.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
STAGES = ("build", "test", "memcheck", "racecheck", "benchmark", "sweep")
LIMIT_SECONDS = 470

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend", "cuda"]
KERNEL_TESTS = ["tests/ops", "tests/nn"]


def commands(stage: str, output: Path) -> list[list[str]]:
    if stage == "build":
        # torch ships pybind11's headers too.
        package = importlib.util.find_spec("pybind11") or torch.__spec__
        headers = Path(package.origin).parent / "include"
        options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
        options += [
            f"-DOC_PYBIND11={headers}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'order_calib'}",
        ]
        return [
            ["cmake", "-S", ".", "-B", str(BUILD), "-G", "Ninja", *options],
            ["cmake", "--build", str(BUILD)],
        ]
    if stage == "test":
        return [
            [sys.executable, "-m", "order_calib", "check"],
            [*PYTEST, "tests/gpu", *KERNEL_TESTS],
        ]
    if stage in ("memcheck", "racecheck"):
        tool = [
            "compute-sanitizer",
            "--tool",
            stage,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=2oc4cuda",
        ]
        chosen = [] if stage == "memcheck" else ["-k", "reference or stable_sort or repeat"]
        return [[*tool, *PYTEST, *KERNEL_TESTS, "--quick", "--cases", "10", *chosen]]
    sections = ["sweep"] if stage == "sweep" else ["headline", "heads", "diagonal", "integration"]
    return [
        [
            sys.executable,
            "-m",
            "benchmarks",
            *sections,
            "--device",
            "cuda",
            "--output",
            str(output / "cuda.json"),
        ]
    ]


def run(stage: str, output: Path) -> str:
    deadline, log = time.monotonic() + LIMIT_SECONDS, output / f"{stage}.log"
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if stage == "memcheck":  # or an overrun would land inside torch's own pool, unseen
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("w") as file:
        for command in commands(stage, output):
            if not shutil.which(command[0]):
                outcome = "not run" if stage.endswith("check") else "failed"
                return f"{outcome}: there is no {command[0]}"
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
            try:
                status = process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                return f"failed: stopped after {LIMIT_SECONDS} s"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            if status and "Device not supported" in log.read_text(errors="replace"):
                return "not run: the sanitizer refused the device"
            if status:
                return "failed"
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"of {', '.join(STAGES)}; the default is all but the last"
    )
    parser.add_argument("--output", type=Path, default=BUILD / "results")
    args = parser.parse_args()
    stages, output = args.stages or STAGES[:-1], args.output.resolve()
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}")
    if not torch.cuda.is_available() and stages != ["build"]:
        parser.error(f"torch {torch.__version__} in {sys.executable} sees no GPU")

    output.mkdir(parents=True, exist_ok=True)
    path = output / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results |= {
        "torch": torch.__version__,
        "gpu": torch.cuda.is_available() and torch.cuda.get_device_name(),
    }
    for stage in stages:
        start = time.monotonic()
        outcome = run(stage, output)
        ending = (output / f"{stage}.log").read_text(errors="replace").splitlines()[-40:]
        results[stage] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - start),
            "log": ending,
        }
        if stage in ("benchmark", "sweep") and (output / "cuda.json").exists():
            results["timings"] = json.loads((output / "cuda.json").read_text())
        path.write_text(json.dumps(results, indent=1))
        print(*ending, f"{stage}: {outcome}", sep="\n", flush=True)
        if stage == "build" and outcome != "passed":
            return 1
    return int(any(results[stage]["outcome"].startswith("failed") for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
