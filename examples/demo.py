"""Calibrates a classifier, and prints it raw, under temperature scaling and under `oc.fit`.

With no argument the classifier is naive Bayes on scikit-learn's digits (Alpaydin and Kaynak, UCI).
Or give it a .npz file with val_logits, val_labels, test_logits and test_labels.
"""

import sys

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

import order_calib as oc


def naive_bayes() -> dict[str, np.ndarray]:
    """A third of the digits each to train, to calibrate and to test."""
    pixels, labels = load_digits(return_X_y=True)
    train, val, test = np.array_split(np.random.default_rng(0).permutation(len(labels)), 3)
    logits = (
        GaussianNB(var_smoothing=1e-4).fit(pixels[train], labels[train]).predict_log_proba(pixels)
    )
    return {
        "val_logits": logits[val],
        "val_labels": labels[val],
        "test_logits": logits[test],
        "test_labels": labels[test],
    }


def main(path: str | None = None) -> None:
    arrays = naive_bayes() if path is None else dict(np.load(path))
    probabilities = "val_probs" in arrays
    kind = "probs" if probabilities else "logits"
    names = [f"val_{kind}", "val_labels", f"test_{kind}", "test_labels"]
    val, val_labels, test, test_labels = (torch.from_numpy(arrays[name]) for name in names)

    calibrator = oc.fit(val, val_labels, probabilities=probabilities)
    temperature = oc.fit(val, val_labels, probabilities=probabilities, method="temperature")
    print(calibrator.report, end="\n\n")

    raw = test.log() if probabilities else test
    outputs = {"raw": raw, "temperature": temperature(test), "oc.fit": calibrator(test)}
    print(oc.metrics.compare(outputs, test_labels))
    print(f"\nKernels: {oc.backend(test)}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
