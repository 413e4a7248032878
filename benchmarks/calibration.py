"""How well `oc.fit` calibrates each file in a folder of real classifier outputs."""

import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record
from order_calib.cli import data
from order_calib.fitting.methods import METHODS

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "logits"
SEEDS = (0, 1, 2)
FEW_ROWS = 200
PAPERS_FILE, CURVES_FILE = "cifar10_densenet40", "cifar100_resnet50"


@dataclasses.dataclass
class Outputs:
    name: str
    val: data.Split
    test: data.Split

    def fit(
        self, rows: int | None = None, seed: int = 0, **options: Any
    ) -> tuple[oc.Calibrator, float]:
        """A calibrator from the validation rows, or a sample of them, and the seconds it took."""
        x, labels = self.val.scores, self.val.labels
        if rows is not None:
            chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:rows]
            x, labels = x[chosen], labels[chosen]
        start = time.perf_counter()
        calibrator = oc.fit(x, labels, probabilities=self.val.probabilities, seed=seed, **options)
        return calibrator, round(time.perf_counter() - start, 2)

    def score(self, out: Tensor, probabilities: bool = False) -> Record:
        total = oc.metrics.Accumulator(probabilities=probabilities).update(out, self.test.labels)
        before = self.test.scores.argmax(1)
        changed = (out.argmax(1) != before) | (
            (out if probabilities else out.softmax(1)).argmax(1) != before
        )
        figures = {name: round(getattr(total, name)(), 6) for name in ("nll", "ece", "accuracy")}
        return figures | {"changed": int(changed.sum())}

    def run(self, rows: int | None = None, seed: int = 0, **options: Any) -> Record:
        calibrator, seconds = self.fit(rows, seed, **options)
        return self.score(calibrator(self.test.scores)) | {
            "seconds": seconds,
            "chose": calibrator.report.method,
        }


def files(folder: Path, name: str = "*") -> Iterator[Outputs]:
    for path in sorted(folder.glob(f"{name}.npz")):
        splits = data.read(path)
        yield Outputs(path.stem, splits["val"], splits["test"])


def _probmetrics(outputs: Outputs) -> Record:
    from probmetrics.calibrators.orderpreserving import IntraOrderPreservingCalibrator
    from probmetrics.distributions import CategoricalLogits

    torch.manual_seed(0)
    theirs, start = IntraOrderPreservingCalibrator(), time.perf_counter()
    theirs.fit_torch(CategoricalLogits(outputs.val.scores), outputs.val.labels.long())
    seconds = round(time.perf_counter() - start, 2)
    out = theirs.predict_proba_torch(CategoricalLogits(outputs.test.scores)).get_logits()
    return outputs.score(out) | {"seconds": seconds}


def quality(device: torch.device, logits: Path) -> Iterator[Record]:
    for outputs in files(logits):
        record = {"file": outputs.name, "shape": list(outputs.val.scores.shape)}
        record["probabilities"] = outputs.val.probabilities
        if not outputs.val.probabilities:
            record["raw"] = outputs.score(outputs.test.scores)
            if importlib.util.find_spec("probmetrics"):
                record["probmetrics"] = _probmetrics(outputs)
        record |= {
            method: outputs.run(method=method) for method in ("temperature", "diag", "oi", "op")
        }
        record["auto"] = [outputs.run(seed=seed) for seed in SEEDS]
        record["few_rows"] = [
            {
                method: outputs.run(FEW_ROWS, seed, method=method)
                for method in ("temperature", "auto")
            }
            for seed in SEEDS
        ]
        yield record


def paper(device: torch.device, logits: Path) -> Iterator[Record]:
    """Every method under the paper's protocol and metrics, with no fall-back to temperature."""
    for outputs in files(logits, PAPERS_FILE):
        x, labels = outputs.test.scores, outputs.test.labels
        for method in ("raw", *list(METHODS)[1:]):
            out, settings = x, {}
            if method != "raw":
                calibrator = outputs.fit(method=method, protocol="paper", guard=False)[0]
                out, settings = calibrator(x), calibrator.report.settings
            clipped = out.double().softmax(1).clamp(min=1e-15)
            yield outputs.score(out) | {
                "method": method,
                "settings": settings,
                "nll": oc.metrics.nll(clipped, labels, probabilities=True),
                "brier": oc.metrics.brier(out, labels) / x.shape[1],
                "classwise_ece": oc.metrics.classwise_ece(out, labels, bins=14) * x.shape[1],
            }


def curves(device: torch.device, logits: Path) -> Iterator[Record]:
    for outputs in files(logits, CURVES_FILE):
        for method in ("temperature", "diag", "oi", "op", "auto", "matrix", "dirichlet"):
            for percent in (10, 20, 40, 60, 80, 100):
                rows = len(outputs.val.scores) * percent // 100
                yield {"method": method, "percent": percent} | outputs.run(
                    rows, method=method, guard=method == "auto"
                )
        for method in ("matrix", "dirichlet"):
            for penalty in (1e1, 1e2, 1e3, 1e4, 1e5):
                yield {"method": method, "penalty": penalty} | outputs.run(
                    method=method, penalty=penalty, guard=False
                )


CPU_ONLY = True

# Rahimi et al. (2020) on CIFAR-10 with DenseNet-40: NLL, and ECE in percent as the authors
# corrected it.
PAPER = {
    "raw": (0.42821, 5.50),
    "temperature": (0.22509, 0.95),
    "dirichlet": (0.22371, None),
    "matrix": (0.22240, None),
    "diag": (0.22551, 0.83),
    "oi": (0.23097, 1.03),
    "op": (0.22798, 1.08),
}


def quality_table(records: list[Record]) -> str:
    def cell(scores: Record | None) -> str:
        return f"{scores['nll']:.4f} ({scores['ece']:.1%})" if scores else "–"

    names = ("raw", "temperature", "probmetrics", "diag", "oi", "op")
    rows = [
        [
            f"{r['file']}, {tables.shape(r['shape'])}",
            *(cell(r.get(name)) for name in names),
            f"**{cell(r['auto'][0])}**",
            f"{r['auto'][0]['seconds']:.1f} / "
            + (f"{r['probmetrics']['seconds']:.1f}" if "probmetrics" in r else "–"),
        ]
        for r in records
    ]
    files = [r for r in records if not r["probabilities"]] or records
    summary = []
    for seed in range(len(files[0]["auto"])):
        full = [r["auto"][seed]["nll"] / r["temperature"]["nll"] for r in files]
        few = [
            r["few_rows"][seed]["auto"]["nll"] / r["few_rows"][seed]["temperature"]["nll"]
            for r in files
        ]
        changed = sum(
            r["auto"][seed]["changed"] + r["few_rows"][seed]["auto"]["changed"] for r in records
        )
        figures = [
            f"{f(ratios):.4f}" for ratios in (full, few) for f in (statistics.geometric_mean, max)
        ]
        summary.append([seed, *figures, changed])
    return (
        tables.markdown(["File", *names, "auto", "Seconds, auto / probmetrics"], rows)
        + f"\n\nThe NLL of `auto` over temperature's, on the {len(files)} files of logits:\n\n"
        + tables.markdown(
            [
                "Seed",
                "Geometric mean",
                "Worst file",
                "Mean at 200 rows",
                "Worst at 200 rows",
                "Predictions changed",
            ],
            summary,
        )
    )


def paper_table(records: list[Record]) -> str:
    rows = []
    for r in records:
        nll, ece = PAPER.get(r["method"], (None, None))
        chosen = ", ".join(f"{name} {value}" for name, value in r["settings"].items())
        theirs = f"{nll:.5f}" if nll else "–", f"{ece:.2f}" if ece else "–"
        ours = f"{r['brier']:.5f}", f"{r['classwise_ece']:.5f}", r["changed"], chosen
        rows.append(
            [r["method"], f"{r['nll']:.5f}", theirs[0], f"{100 * r['ece']:.2f}", theirs[1], *ours]
        )
    return tables.markdown(
        [
            "Method",
            "NLL",
            "Paper",
            "ECE %",
            "Paper",
            "Brier",
            "Classwise ECE",
            "Predictions changed",
            "Chosen",
        ],
        rows,
    )


def curves_table(records: list[Record]) -> str:
    sized = [r for r in records if "percent" in r]
    methods, percents = (
        list(dict.fromkeys(r[key] for r in sized)) for key in ("method", "percent")
    )
    rows = [
        [method, *(f"{r['nll']:.4f}" for r in sized if r["method"] == method)] for method in methods
    ]
    return tables.markdown(["Test NLL", *(f"{percent} %" for percent in percents)], rows)
