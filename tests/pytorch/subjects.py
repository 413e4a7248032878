"""Every op, module and kind of calibrator, each as a module of one (rows, 6) tensor."""

import torch
from torch import nn

import order_calib as oc
from tests.samples import MODULES, fitted, scores_for, shaken


class WithSlopes(nn.Module):
    def __init__(self, op, width=6):
        super().__init__()
        self.op, self.m = op, nn.Parameter(torch.rand(width))

    def forward(self, x):
        return self.op(x, self.m)


class Callable(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.rand(6))

    def forward(self, x):
        return oc.integrate(lambda t: (self.a * t).cos(), x, 0.5, steps=20)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = oc.nn.Monotonic((4, 4), context_features=1, activation="tanh", steps=20)

    def forward(self, x):
        return self.f(x / 8, x.flip(-1)[..., None] / 8)


def two_halves(x, m):
    values, indices = oc.sort(x)
    return oc.cumsum_unsort(values, indices, m + values.sin(), activation="softplus")


CALIBRATORS = {
    f"fit-{name}": lambda name=name: fitted(name).requires_grad_()
    for name in (
        "auto",
        "head",
        "diag",
        "paper-op",
        "dirichlet",
        "probabilities",
        "freed",
        "multilabel",
    )
}
# With too few rows to learn from, the default map has no ramps.
CALIBRATORS["fit-plain"] = lambda: oc.fit(*scores_for("auto", 20, 0)).requires_grad_()
CALIBRATION_MODULES = {
    name: lambda make=make: shaken(make(6), 0.1) for name, make in MODULES.items()
}
SUBJECTS = {
    "order_preserving": lambda: WithSlopes(oc.order_preserving),
    "two-halves": lambda: WithSlopes(two_halves),
    "integrate-callable": Callable,
    "monotonic": Conditioned,
    **CALIBRATION_MODULES,
    **CALIBRATORS,
}


def sample(name, rows=5, seed=3):
    return scores_for(name.removeprefix("fit-"), rows, seed)[0]
