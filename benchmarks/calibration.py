"""A folder of real classifier outputs, and the paper's experiments on it."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record
from order_calib.cli import data
from order_calib.fitting.options import METHODS

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "logits"
# NLLs clip probabilities here, as the paper does, so that an exact zero leaves a finite figure.
LEAST_PROBABILITY = 1e-15
PAPERS_FILE, CURVES_FILE = "cifar10_densenet40", "cifar100_resnet50"
# Their ratios would decide any mean.
EXTREME_FILES = ("news20_probs", "speaker_fvcaus")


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
        figures = {name: round(getattr(total, name)(), 6) for name in ("brier", "ece", "accuracy")}
        p = (out.double() if probabilities else out.double().softmax(1)).gather(
            1, self.test.labels.long()[:, None]
        )
        figures["nll"] = round(float(-p.clamp(min=LEAST_PROBABILITY).log().mean()), 6)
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


class Logits(NamedTuple):
    name: str
    val: Tensor
    val_labels: Tensor
    test: Tensor
    test_labels: Tensor


def ordinary_logits(folder: Path) -> Iterator[Logits]:
    """The ordinary files, with the logarithm of any that holds probabilities."""
    for outputs in files(folder):
        splits = []
        for split in (outputs.val, outputs.test):
            x = split.scores.float()
            x = x.clamp(min=LEAST_PROBABILITY).log() if outputs.val.probabilities else x
            splits += [x, split.labels.long()]
        if outputs.name not in EXTREME_FILES:
            yield Logits(outputs.name, *splits)


def paper(device: torch.device, logits: Path) -> Iterator[Record]:
    """Every method under the paper's protocol and metrics, with no fall-back to temperature."""
    for outputs in files(logits, PAPERS_FILE):
        x, labels = outputs.test.scores, outputs.test.labels
        for method in ("raw", *list(METHODS)[1:]):
            out, settings = x, {}
            if method != "raw":
                calibrator = outputs.fit(method=method, protocol="paper", guard=False)[0]
                out, settings = calibrator(x), calibrator.report.settings
            yield outputs.score(out) | {
                "method": method,
                "settings": settings,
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
