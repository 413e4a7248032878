"""Integration and DIAG, against UMNN and zuko."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record, both_ways, check, compiled, forward, peak_bytes, race
from order_calib.reference.table import build_table

STEPS = 50
# The limits' standard deviation. The further they reach, the more units switch on the way.
SPREAD = 3


def _umnn(g: oc.nn.Integrand, context: Tensor) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    from UMNN.MonotonicNN import IntegrandNN, _flatten
    from UMNN.ParallelNeuralIntegral import ParallelNeuralIntegral

    theirs = IntegrandNN(2, list(g.hidden)).to(context.device)
    theirs.load_state_dict(g.state_dict())

    def integral(x: Tensor) -> Tensor:
        x, flat = x[:, None], _flatten(theirs.parameters())
        return ParallelNeuralIntegral.apply(torch.zeros_like(x), x, theirs, flat, context, STEPS)[
            :, 0
        ]

    return integral, list(theirs.parameters())


def _zuko(g: oc.nn.Integrand, context: Tensor, x: Tensor) -> Tensor:
    from zuko.utils import gauss_legendre

    return gauss_legendre(
        lambda t: g(t, context), torch.zeros_like(x), x, STEPS + 1, list(g.parameters())
    )


def _eager_table(module: oc.nn.Diagonal, x: Tensor) -> Tensor:
    """The same table and the least that a lookup takes, with no care for masks or order."""
    integrals = functools.partial(oc.integrate, module.integrand)
    values, slopes = build_table(integrals, x, module.locate_panels()).unbind(1)
    step = 2.0**module.exponent
    knots = (
        (x.detach() / step)
        .floor()
        .clamp(module.first_knot - 1, module.first_knot + len(values) - 2)
    )
    entries = (knots - (module.first_knot - 1)).long().flatten()
    value, slope = (t.index_select(0, entries).view_as(x) for t in (values, slopes))
    return value + (x - knots.clamp(min=module.first_knot) * step) * slope


def integration(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    for width in (10, 50, 100):
        for count in (2**8, 2**13) if device.type == "cpu" else (2**12, 2**18):
            g = oc.nn.Integrand((width, width), context_features=1).to(device)
            x, context, grad = (torch.randn(s, device=device) for s in (count, (count, 1), count))
            x *= SPREAD
            ours, parameters = (
                functools.partial(oc.integrate, g, context=context),
                list(g.parameters()),
            )
            contenders = {"ours": (ours, parameters)}
            contenders["eager"] = (
                functools.partial(oc.reference.integrate, g, context=context),
                parameters,
            )
            if importlib.util.find_spec("UMNN"):
                contenders["UMNN"] = _umnn(g, context)
            if importlib.util.find_spec("zuko"):
                contenders["zuko"] = functools.partial(_zuko, g, context), parameters

            training = {name: both_ways(f, [x], grad, p) for name, (f, p) in contenders.items()}
            expected = training["ours"]()
            for name, call in training.items():
                for actual, wanted in zip(call(), expected, strict=True):
                    # zuko has other nodes, and at a ReLU's bends that moves the gradients.
                    check(name, actual, wanted, 5e-2 if name == "zuko" else 2e-2)
            longer = both_ways(functools.partial(ours, steps=10 * STEPS), [x], grad, parameters)
            yield {
                "hidden": width,
                "count": count,
                "forward": race(
                    {name: forward(f, x) for name, (f, _) in contenders.items()}, device
                ),
                "both": race(training, device),
                "peak_bytes_at_ten_times_the_steps": peak_bytes(longer, device),
            }


def diagonal(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    module = oc.nn.Diagonal((10, 10)).to(device)
    module.integrand.net[-1].reset_parameters()
    x, grad = 4 * torch.randn(2, 4096, 1000, device=device)
    eager, parameters = functools.partial(_eager_table, module), list(module.parameters())
    functions = {"ours": module, "eager": eager, "compiled": compiled(eager)}
    training = {name: both_ways(f, [x], grad, parameters) for name, f in functions.items()}
    for name, call in training.items():
        for actual, wanted in zip(call(), training["eager"](), strict=True):
            check(name, actual, wanted, 1e-2)

    # UMNN cannot hold the whole batch, so it is timed on a part and compared by the element.
    part = 2**14
    if importlib.util.find_spec("UMNN"):
        integral, theirs = _umnn(
            oc.nn.Integrand((10, 10), context_features=1), x.new_zeros(part, 1)
        )
        training["UMNN"] = both_ways(integral, [x.flatten()[:part]], grad.flatten()[:part], theirs)
    serving = {name: forward(f, x) for name, f in functions.items()} | {
        "softmax": lambda: x.softmax(-1)
    }
    yield {
        "shape": list(x.shape),
        "umnn_elements": part,
        "forward": race(serving, device),
        "both": race(training, device),
    }


def integration_table(records: list[Record]) -> str:
    return tables.markdown(
        [
            "Hidden",
            "Integrals",
            "Ours",
            "UMNN",
            "zuko",
            "Our reference",
            "Forward alone, UMNN",
            "Peak MB, ours / at 500 steps / UMNN",
        ],
        [
            [
                (r["hidden"],) * 2,
                r["count"],
                tables.time(r["both"]["ours"]),
                *(tables.times(r["both"], name) for name in ("UMNN", "zuko", "eager")),
                tables.times(r["forward"], "UMNN"),
                tables.megabytes(
                    r["both"]["ours"]["peak_bytes"],
                    r["peak_bytes_at_ten_times_the_steps"],
                    r["both"].get("UMNN", {}).get("peak_bytes", 0),
                ),
            ]
            for r in records
        ],
    )


def diagonal_table(records: list[Record]) -> str:
    (r,) = records
    share = r["shape"][0] * r["shape"][1] / r["umnn_elements"]
    umnn = f"{tables.ratio(r['both'], 'UMNN') * share:.0f}×" if "UMNN" in r["both"] else "–"
    passes = [("Forward and backward", r["both"], umnn), ("Forward", r["forward"], "–")]
    return tables.markdown(
        [tables.shape(r["shape"]), "Ours", "eager", "compiled", "softmax", "UMNN, an element"],
        [
            [
                name,
                tables.time(t["ours"]),
                *(tables.times(t, n) for n in ("eager", "compiled", "softmax")),
                u,
            ]
            for name, t, u in passes
        ],
    )
