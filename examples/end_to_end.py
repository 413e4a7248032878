"""Trains a classifier `g` through a calibration map `f`, which learns from held-out rows alone.

The result needs no later fit. For contrast, it also trains `g` alone, and both on the same rows.
"""

import digits
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import order_calib as oc

FAMILIES = {
    "Diagonal": oc.nn.Diagonal,
    "OrderInvariant": lambda: oc.nn.OrderInvariant(10),
    "OrderPreserving": lambda: oc.nn.OrderPreserving(10),
}
# The temperature must keep up with g. A network in f must not learn a few hundred rows by heart.
TEMPERATURE_RATE, FAMILY_RATE = 0.03, 3e-5


def train_through(
    g: nn.Module, family: nn.Module, train: digits.Split, held_out: digits.Split
) -> nn.Module:
    temperature = oc.nn.Temperature()
    f = nn.Sequential(temperature, family)
    for_g = torch.optim.Adam(g.parameters(), digits.RATE)
    for_f = torch.optim.Adam(
        [
            {"params": temperature.parameters(), "lr": TEMPERATURE_RATE},
            {"params": family.parameters(), "lr": FAMILY_RATE},
        ]
    )
    for (pixels, labels), (new_pixels, new_labels) in zip(
        digits.batches(train), digits.batches(held_out), strict=True
    ):
        for_g.zero_grad()
        cross_entropy(f(g(pixels)), labels).backward()
        for_g.step()

        for_f.zero_grad()
        cross_entropy(f(g(new_pixels).detach()), new_labels).backward()
        for_f.step()
    return nn.Sequential(g, f).eval().requires_grad_(False)


def compare(seed: int = 0) -> tuple[dict[str, Tensor], Tensor]:
    """The test logits of each way to train, and the test labels."""
    train, held_out, (pixels, labels) = digits.splits()
    g = digits.train(digits.network(seed), train)
    logits = {"g": g(pixels), "g, then oc.fit": oc.fit(g(held_out[0]), held_out[1])(g(pixels))}
    naive = nn.Sequential(digits.network(seed), oc.nn.OrderInvariant(10))
    logits["f∘g on the same rows"] = digits.train(naive, train)(pixels)
    for name, family in {"Temperature": nn.Identity, **FAMILIES}.items():
        model = train_through(digits.network(seed), family(), train, held_out)
        logits[f"{name}∘g"] = model(pixels)
    return logits, labels


def main() -> None:
    logits, labels = compare()
    print(digits.HEADER)
    for name, each in logits.items():
        print(digits.scores(name, each, labels))


if __name__ == "__main__":
    main()
