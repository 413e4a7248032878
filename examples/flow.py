"""Trains an autoregressive flow on two spirals, and plots its density and samples."""

import argparse

import torch
from torch import Tensor, nn
from torch.distributions import Normal

import order_calib as oc

LAYERS = 3
HIDDEN = (32, 32)
CONTEXT_FEATURES = 8
STEPS = 1500
BATCH = 256
LEARNING_RATE = 0.008
BASE = Normal(0.0, 1.0)


class Layer(nn.Module):
    """Maps the first coordinate alone and the second given the first, then swaps them."""

    def __init__(self) -> None:
        super().__init__()
        self.first = oc.nn.Monotonic(HIDDEN)
        self.second = oc.nn.Monotonic(HIDDEN, context_features=CONTEXT_FEATURES)
        self.context = nn.Sequential(
            nn.Linear(1, HIDDEN[0]),
            nn.ReLU(),
            nn.Linear(*HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN[1], CONTEXT_FEATURES),
        )

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both results, and the Jacobian's log-determinant."""
        u, du = self.first.with_derivative(a)
        v, dv = self.second.with_derivative(b, self.context(a[..., None]))
        return v, u, du.log() + dv.log()

    def inverse(self, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        a = self.first.inverse(u)
        return a, self.second.inverse(v, self.context(a[..., None]))


class Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def log_prob(self, points: Tensor) -> Tensor:
        a, b = points.unbind(-1)
        total = 0
        for layer in self.layers:
            a, b, log_determinant = layer(a, b)
            total = total + log_determinant
        return total + BASE.log_prob(a) + BASE.log_prob(b)

    def sample(self, count: int) -> Tensor:
        a, b = BASE.sample((2, count))
        for layer in reversed(self.layers):
            a, b = layer.inverse(a, b)
        return torch.stack([a, b], -1)


def spirals(count: int) -> Tensor:
    turns = torch.rand(count).sqrt()
    angle = 1.5 * torch.pi * turns + torch.pi * torch.randint(2, (count,))
    arms = (0.4 + 2.1 * turns[:, None]) * torch.stack([angle.cos(), angle.sin()], -1)
    return arms + 0.12 * torch.randn(count, 2)


def train(steps: int = STEPS) -> Flow:
    flow = Flow()
    optimizer = torch.optim.Adam(flow.parameters(), LEARNING_RATE, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        flow.log_prob(spirals(BATCH)).mean().neg().backward()
        nn.utils.clip_grad_norm_(flow.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    return flow.requires_grad_(False)


def plot(flow: Flow, samples: Tensor, path: str) -> None:
    edge = 3.2
    axis = torch.linspace(-edge, edge, 200)
    density = flow.log_prob(torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)).exp()
    figure = oc.plots.new_figure(9, 3.5)
    left, middle, right = figure.subplots(1, 3, sharex=True, sharey=True)
    middle.imshow(density, extent=(-edge, edge, -edge, edge), origin="lower", cmap="Blues")
    for axes, points in [(left, spirals(len(samples))), (right, samples)]:
        axes.scatter(*points.T, s=2, linewidths=0)
    for axes, title in [(left, "Data"), (middle, "The flow's density"), (right, "Its samples")]:
        axes.set(title=title, xlim=(-edge, edge), ylim=(-edge, edge), aspect="equal")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--output", default="flow.png", help="where the picture goes")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    flow = train(arguments.steps)
    held_out = spirals(10_000)
    normal = Normal(held_out.mean(0), held_out.std(0))
    print(f"NLL of a normal  {-normal.log_prob(held_out).sum(1).mean():.3f}")
    print(f"NLL of the flow  {-flow.log_prob(held_out).mean():.3f}")
    samples = flow.sample(5000)
    print(f"The farthest of {len(samples)} samples is at {samples.abs().max():.1f}")
    plot(flow, samples, arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
