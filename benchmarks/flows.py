"""`Monotonic` against UMNN and moving nodes, and the example flow against zuko's UNAF."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import order_calib as oc
from benchmarks import tables
from benchmarks.integration import SPREAD
from benchmarks.measure import Record, both_ways, check, forward, race
from examples import flow as example

CPU_ONLY = True
CONTEXT_FEATURES = 8


def _moving_nodes(f: oc.nn.Monotonic, context: Tensor, x: Tensor) -> Tensor:
    """The same network under the paper's rule."""
    offset, log_scale = f.net(context).unbind(-1)
    return log_scale.exp() * oc.integrate(f.integrand, x, context=context, steps=f.steps) + offset


def _umnn(f: oc.nn.Monotonic, context: Tensor) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """UMNN's network, whose weights `f` takes."""
    from UMNN import MonotonicNN

    theirs = MonotonicNN(1 + CONTEXT_FEATURES, list(f.hidden), nb_steps=f.steps)
    f.load_state_dict(theirs.state_dict())
    return lambda x: theirs(x[:, None], context)[:, 0], list(theirs.parameters())


def monotonic(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    for hidden in [(10, 10), (50, 50), (100, 100), (50, 50, 50)]:
        for count in (2**8, 2**13):
            f = oc.nn.Monotonic(hidden, context_features=CONTEXT_FEATURES)
            x, context, grad = (torch.randn(s) for s in (count, (count, CONTEXT_FEATURES), count))
            x *= SPREAD
            f.floor.zero_()  # the others have none
            ours, parameters = functools.partial(f, context=context), list(f.parameters())
            contenders = {
                "ours": (ours, parameters),
                "moving": (functools.partial(_moving_nodes, f, context), parameters),
            }
            if importlib.util.find_spec("UMNN"):
                contenders["UMNN"] = _umnn(f, context)
            training = {name: both_ways(g, [x], grad, p) for name, (g, p) in contenders.items()}
            for name, call in training.items():
                for actual, wanted in zip(call(), training["ours"](), strict=True):
                    check(name, actual, wanted, 5e-2)
            y = ours(x).detach()
            check("inverse", f.inverse(y, context), x)
            serving = {"ours": forward(ours, x), "inverse": forward(f.inverse, y, context)}
            yield {
                "hidden": list(hidden),
                "count": count,
                "both": race(training, device, 5),
                "forward": race(serving, device, 5),
            }


def monotonic_table(records: list[Record]) -> str:
    return tables.markdown(
        [
            "Hidden",
            "Elements",
            "Forward and backward",
            "UMNN",
            "Moving nodes",
            "Forward",
            "Inverse",
        ],
        [
            [
                tuple(r["hidden"]),
                r["count"],
                tables.time(r["both"]["ours"]),
                tables.times(r["both"], "UMNN"),
                tables.times(r["both"], "moving"),
                tables.time(r["forward"]["ours"]),
                tables.times(r["forward"], "inverse"),
            ]
            for r in records
        ],
    )


class _Univariate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.f = oc.nn.Monotonic(example.HIDDEN, context_features=example.CONTEXT_FEATURES)

    def forward(self, context: Tensor) -> torch.distributions.Transform:
        return self.f.transform(context)


def _zukos() -> dict[str, nn.Module]:
    """UNAF with the example's sizes, and the same layers of zuko around `Monotonic`."""
    from zuko import flows

    signal, widths = example.CONTEXT_FEATURES, {"hidden_features": example.HIDDEN}
    unaf = flows.UNAF(2, transforms=example.LAYERS, signal=signal, network=widths, **widths)
    layers = [
        flows.MaskedAutoregressiveTransform(
            2, order=[i % 2, 1 - i % 2], univariate=_Univariate(), shapes=[(signal,)], **widths
        )
        for i in range(example.LAYERS)
    ]
    return {"UNAF": unaf, "in zuko": flows.Flow(layers, unaf.base)}


def _training(
    module: nn.Module, log_prob: Callable[[Tensor], Tensor], points: Tensor
) -> Callable[[], object]:
    return lambda: torch.autograd.grad(log_prob(points).mean(), list(module.parameters()))


def flow(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    # Our work depends on how far from zero the layers' inputs lie, so our flow is the trained one.
    ours, count = example.train().requires_grad_(), 1024
    points = example.spirals(count)
    sampling = {"ours": forward(lambda: ours.sample(count))}
    training = {"ours": _training(ours, ours.log_prob, points)}
    for name, theirs in _zukos().items() if importlib.util.find_spec("zuko") else ():
        sampling[name] = forward(lambda theirs=theirs: theirs().sample((count,)))
        training[name] = _training(theirs, lambda x, theirs=theirs: theirs().log_prob(x), points)
    yield {"count": count, "sample": race(sampling, device, 5), "train": race(training, device, 5)}


def flow_table(records: list[Record]) -> str:
    (r,) = records
    passes = {"Sampling": r["sample"], "Log-density and its gradient": r["train"]}
    return tables.markdown(
        [f"{r['count']} points", "The example", "zuko's UNAF", "`Monotonic` in zuko"],
        [
            [name, tables.time(t["ours"]), tables.times(t, "UNAF"), tables.times(t, "in zuko")]
            for name, t in passes.items()
        ],
    )
