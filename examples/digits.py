"""scikit-learn's bundled digits (Alpaydin and Kaynak, UCI), and a small network for them."""

from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import order_calib as oc

Split = tuple[Tensor, Tensor]
# Long enough to be over-confident.
EPOCHS, BATCH, RATE = 60, 100, 0.01


def splits() -> tuple[Split, Split, Split]:
    """Rows to train on, to calibrate on and to test on. Noise makes the task hard enough."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    generator = torch.Generator().manual_seed(0)
    pixels = pixels.float() / 16 + 0.3 * torch.randn(pixels.shape, generator=generator)
    train, calibrate, test = torch.randperm(len(labels), generator=generator).chunk(3)
    return (
        (pixels[train], labels[train]),
        (pixels[calibrate], labels[calibrate]),
        (pixels[test], labels[test]),
    )


def network(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def batches(rows: Split) -> Iterator[Split]:
    pixels, labels = rows
    generator = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels), generator=generator).split(BATCH):
            yield pixels[batch], labels[batch]


def train(model: nn.Module, rows: Split) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    for pixels, labels in batches(rows):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


HEADER = f"{'':24}{'NLL':>9}{'ECE':>9}{'accuracy':>10}"


def scores(title: str, logits: Tensor, labels: Tensor, probabilities: bool = False) -> str:
    total = oc.metrics.Accumulator(probabilities=probabilities).update(logits, labels)
    return f"{title:24}{total.nll():9.5f}{total.ece():9.2%}{total.accuracy():10.2%}"
