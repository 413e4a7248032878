"""Calibrates a classifier, and prints its NLL, ECE and accuracy before and after.

With no argument it trains the classifier first. Or give it a .npz file with val_logits, val_labels,
test_logits and test_labels.
"""

import sys

import digits
import numpy as np
import torch

import order_calib as oc


def main(path: str | None = None) -> None:
    if path is None:
        train, (val_pixels, val_labels), (test_pixels, test_labels) = digits.splits()
        model = digits.train(digits.network(), train)
        val, test, probabilities = model(val_pixels), model(test_pixels), False
    else:
        with np.load(path) as arrays:
            probabilities = "val_probs" in arrays
            kind = "probs" if probabilities else "logits"
            names = [f"val_{kind}", "val_labels", f"test_{kind}", "test_labels"]
            val, val_labels, test, test_labels = (torch.from_numpy(arrays[name]) for name in names)

    calibrator = oc.fit(val, val_labels, probabilities=probabilities)
    calibrated = calibrator(test)

    print(calibrator.report, end="\n\n")
    print(digits.HEADER)
    print(digits.scores("Before", test, test_labels, probabilities))
    print(digits.scores("After", calibrated, test_labels))
    changed = int((calibrated.argmax(1) != test.argmax(1)).sum())
    print(f"{changed} of {len(test)} predictions changed. Kernels: {oc.backend(test)}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
