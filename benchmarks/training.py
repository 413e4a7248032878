"""The ways to train `f∘g` in examples/end_to_end.py, over several seeds."""

import runpy
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record

CPU_ONLY = True
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SEEDS = (0, 1, 2)
BASELINE = "g, then oc.fit"


def training(device: torch.device, logits: Path) -> Iterator[Record]:
    sys.path.append(str(EXAMPLES))
    compare = runpy.run_path(str(EXAMPLES / "end_to_end.py"))["compare"]
    for seed in SEEDS:
        models, labels = compare(seed)
        for name, out in models.items():
            total = oc.metrics.Accumulator().update(out, labels)
            scores = {"nll": total.nll(), "ece": total.ece(), "accuracy": total.accuracy()}
            yield {"model": name, "seed": seed} | {k: round(float(v), 5) for k, v in scores.items()}


def training_table(records: list[Record]) -> str:
    baseline = {r["seed"]: r["nll"] for r in records if r["model"] == BASELINE}
    rows = []
    for name in dict.fromkeys(r["model"] for r in records):
        runs = [r for r in records if r["model"] == name]
        nll, ece, accuracy = (
            statistics.mean(r[k] for r in runs) for k in ("nll", "ece", "accuracy")
        )
        worst = max(r["nll"] / baseline[r["seed"]] for r in runs)
        rows.append([name, f"{accuracy:.1%}", f"{ece:.1%}", f"{nll:.3f}", f"{worst:.2f}"])
    return tables.markdown(
        ["Model", "Accuracy", "ECE", "NLL", "NLL over the fit's, worst seed"], rows
    )
