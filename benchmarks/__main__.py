"""Runs sections of the benchmark, and keeps their results in one data file a device."""

import argparse
import datetime
import importlib.metadata
import json
import platform
import re
import subprocess
from pathlib import Path

import torch

import order_calib as oc
from benchmarks import calibration, sections
from benchmarks.measure import Record, unsteady
from order_calib.cli.check import versions

ROOT = Path(__file__).resolve().parents[1]


def commit() -> str:
    """The code that is timed, with "-dirty" if it has changes that are not committed."""
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=ROOT, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def machine(device: torch.device, code: str) -> Record:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    return versions() | {
        "code": code,
        "date": datetime.date.today().isoformat(),
        "cpu": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        "backend": oc.backend(torch.empty(0, device=device)),
        **{name: installed.get(name) for name in ("numpy", "umnn", "zuko", "probmetrics")},
    }


def write(results: dict[str, Record], path: Path) -> None:
    """JSON with one record a line, so that a new run makes a readable diff."""
    parts = []
    for name, section in results.items():
        records = ",\n  ".join(map(json.dumps, section["records"]))
        parts.append(
            f'"{name}": {{"machine": {json.dumps(section["machine"])}, "records": [\n  '
            f"{records}\n]}}"
        )
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main() -> None:
    known = sections.find()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(known)}")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device
    )
    parser.add_argument(
        "--logits",
        type=Path,
        default=calibration.FOLDER,
        help="a folder of .npz files",
    )
    parser.add_argument("--threads", type=int, default=1, help="for every contender (default: 1)")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/DEVICE.json")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(known):
        parser.error(f"there is no section {unknown.pop()}")

    path = args.output or ROOT / "benchmarks" / "results" / f"{args.device.type}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    code = commit()
    default = [name for name in known if args.device.type == "cpu" or not known[name].cpu_only]
    for name in args.sections or default:
        torch.set_num_threads(args.threads)
        records = []
        for record in known[name].run(args.device, args.logits):
            records.append(record)
            results[name] = {"machine": machine(args.device, code), "records": records}
            write(results, path)
        table = known[name].table(records) if records else f"No files in {args.logits}."
        print(f"\n{name}\n\n{table}", flush=True)
        if noisy := unsteady(records):
            print(f"\nNot steady: {', '.join(noisy)}.", flush=True)


if __name__ == "__main__":
    main()
