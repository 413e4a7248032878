"""Trains a network `g` alone and with each family `f` on top, then calibrates each afterwards."""

import digits
import torch
from torch import nn

import order_calib as oc

FAMILIES = {
    "Temperature": oc.nn.Temperature,
    "Diagonal": oc.nn.Diagonal,
    "OrderInvariant": lambda: oc.nn.OrderInvariant(10),
    "OrderPreserving": lambda: oc.nn.OrderPreserving(10),
}


def main() -> None:
    train, (val_pixels, val_labels), (pixels, labels) = digits.splits()
    models = {"g": digits.network}
    for name, family in FAMILIES.items():
        models[f"{name}∘g"] = lambda family=family: nn.Sequential(digits.network(), family())

    print(digits.HEADER)
    for name, make in models.items():
        model = digits.train(make(), train)
        logits = model(pixels)
        calibrated = oc.fit(model(val_pixels), val_labels)(logits)
        assert torch.equal(calibrated.argmax(1), logits.argmax(1))
        print(digits.scores(name, logits, labels))
        print(digits.scores("  then oc.fit", calibrated, labels))


if __name__ == "__main__":
    main()
