"""Redraws the pictures of docs/metrics.md. All but the detector's need the real logits."""

from pathlib import Path

import numpy as np
import torch

import order_calib as oc

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
LOGITS = ROOT.parent / "shared" / "logits" / "cifar100_resnet50.npz"


def detector() -> None:
    """Made-up scores at 1 % positives."""
    torch.manual_seed(0)
    labels = (torch.rand(2, 50_000) < 0.01).long()
    scores = 2.5 * (torch.randn(labels.shape) + 2.5 * labels) - 3.125
    calibrated = oc.fit(scores[0], labels[0])(scores[1])
    oc.plots.reliability(scores[1], calibrated, labels[1]).savefig(IMAGES / "detector.png")


def classifier() -> None:
    with np.load(LOGITS) as data:
        rows, x, labels = (
            (data["val_logits"], data["val_labels"]),
            data["test_logits"],
            data["test_labels"],
        )
    fits = {method: oc.fit(*rows, method=method) for method in ("temperature", "auto", "diag")}
    oc.plots.diagonal(fits.pop("diag")).savefig(IMAGES / "diagonal.png")
    oc.plots.confidence(fits, x).savefig(IMAGES / "confidence.png")
    oc.plots.reliability(x, fits["auto"](x), labels).savefig(IMAGES / "reliability.png")


def main() -> None:
    detector()
    if LOGITS.exists():
        classifier()


if __name__ == "__main__":
    main()
