"""The modules that users train, against the paper's formula in PyTorch with the same network."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Call, Record, both_ways, check, compiled, forward, race
from order_calib.reference.modules import UNIT_SLOPE
from order_calib.runtime import backends

FAMILIES = (oc.nn.OrderInvariant, oc.nn.OrderPreserving)
SHAPES = [(65536, 10), (8192, 100), (1024, 1000), (128, 10), (128, 100), (4, 21, 128, 128)]
# With 2²⁴ logits or so, and then a batch of training.
GPU_SHAPES = [(2**24 // width, width) for width in (10, 100, 1000)] + [
    (48, 21, 128, 128),
    (128, 10),
]
# The classifier of a training step: its batch, inputs and hidden units.
BATCH, INPUTS, HIDDEN = 128, 64, 128


class LeanModule(nn.Module):
    """A module's results from plain layers and the lean formula, blind to masks and order."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.sees_sorted = isinstance(module, oc.nn.OrderInvariant)
        self.head = module.head
        self.net = nn.Sequential(
            *(
                nn.Linear(layer.in_features, layer.out_features, device=layer.weight.device)
                if isinstance(layer, nn.Linear)
                else layer
                for layer in module.net
            )
        )
        self.net.load_state_dict(module.net.state_dict())

    def forward(self, x: Tensor) -> Tensor:
        y, indices = x.topk(self.head) if self.head else x.sort(descending=True)
        slopes = functional.softplus(self.net(y if self.sees_sorted else x) + UNIT_SLOPE)
        heights = torch.cat([y[:, :1], y.diff() * slopes[:, :-1]], 1).cumsum(1)
        if not self.head:
            return torch.empty_like(x).scatter_(1, indices, heights)
        slope = slopes[:, -1:]
        return torch.addcmul(heights[:, -1:] - y[:, -1:] * slope, x, slope).scatter_(
            1, indices, heights
        )


def by_pixel(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A function of rows, for maps with their classes on axis 1."""

    def call(x: Tensor) -> Tensor:
        last = x.movedim(1, -1)
        return function(last.reshape(-1, x.shape[1])).view(last.shape).movedim(-1, 1)

    return call


def random_module(
    family: type, width: int, device: torch.device, head: int | None = None
) -> nn.Module:
    torch.manual_seed(0)
    module = family(width, dim=1, head=head).to(device)
    module.net[-1].reset_parameters()
    return module


def modules(device: torch.device, logits: Path) -> Iterator[Record]:
    for shape in GPU_SHAPES if device.type == "cuda" else SHAPES:
        for family in FAMILIES:
            module = random_module(family, shape[1], device)
            lean, (x, grad) = LeanModule(module), 3 * torch.randn(2, *shape, device=device)
            eager, network = (f if len(shape) == 2 else by_pixel(f) for f in (lean, lean.net))
            others = {"eager": eager, "compiled": compiled(eager), "network": network}
            calls = {"ours": both_ways(module, [x], grad, list(module.parameters()))}
            calls |= {
                n: both_ways(f, [x], grad, list(lean.parameters())) for n, f in others.items()
            }
            for name in ("eager", "compiled"):
                for actual, wanted in zip(calls[name](), calls["ours"](), strict=True):
                    check(name, actual, wanted, 1e-2)
            yield {"module": family.__name__, "shape": shape, "both": race(calls, device)}


def modules_table(records: list[Record]) -> str:
    return tables.markdown(
        ["Module", "Shape", "Ours", "eager", "compiled", "Its network alone, against eager"],
        [
            [
                f"`{r['module']}`",
                tables.shape(r["shape"]),
                tables.time(r["both"]["ours"]),
                *(tables.times(r["both"], name) for name in ("eager", "compiled")),
                tables.times(r["both"] | {"ours": r["both"]["network"]}, "eager"),
            ]
            for r in records
        ],
    )


def _step(g: nn.Module, f: nn.Module, x: Tensor, labels: Tensor) -> Call:
    model = copy.deepcopy(nn.Sequential(g, f))
    # With no learning rate the step does all its work, and the weights stay the same for everyone.
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step


def _without_kernels(call: Callable[[], Tensor]) -> Call:
    return backends.use(backends.REFERENCE)(call)


def training_step(device: torch.device, logits: Path) -> Iterator[Record]:
    for width in (10, 100, 1000):
        f = random_module(oc.nn.OrderInvariant, width, device)
        g = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, width)).to(device)
        batch = torch.randn(BATCH, INPUTS).to(device), torch.randint(width, (BATCH,)).to(device)
        calls = {
            "ours": _step(g, f, *batch),
            "eager": _step(g, LeanModule(f), *batch),
            "reference": _without_kernels(_step(g, f, *batch)),
        }
        for name, call in calls.items():
            check(name, call(), calls["ours"]())
        calls["g"] = _step(g, nn.Identity(), *batch)
        yield {"shape": (BATCH, width), "both": race(calls, device)}


def training_step_table(records: list[Record]) -> str:
    return tables.markdown(
        ["Logits", "Ours", "eager", "Our reference", "`g` alone"],
        [
            [
                tables.shape(r["shape"]),
                tables.time(r["both"]["ours"]),
                *(tables.times(r["both"], name) for name in ("eager", "reference", "g")),
            ]
            for r in records
        ],
    )


def heads(device: torch.device, logits: Path) -> Iterator[Record]:
    for shape in [(64, 50257), (16, 262144)]:
        module = random_module(oc.nn.OrderInvariant, shape[1], device, head=32)
        lean, (x, grad) = LeanModule(module), 3 * torch.randn(2, *shape, device=device)
        contenders = {"ours": module, "eager": lean}
        training = {n: both_ways(f, [x], grad, list(f.parameters())) for n, f in contenders.items()}
        for actual, wanted in zip(training["ours"](), training["eager"](), strict=True):
            check("the head", actual, wanted, 1e-2)
        serving = {"ours": forward(module, x), "softmax": lambda x=x: x.softmax(-1)}
        yield {"shape": shape, "forward": race(serving, device, 21), "both": race(training, device)}


def heads_table(records: list[Record]) -> str:
    return tables.markdown(
        [
            "Shape",
            "Forward",
            "As a multiple of softmax's time",
            "Forward and backward",
            "eager",
        ],
        [
            [
                tables.shape(r["shape"]),
                tables.time(r["forward"]["ours"]),
                f"{1 / tables.ratio(r['forward'], 'softmax'):.2f}",
                tables.time(r["both"]["ours"]),
                tables.times(r["both"], "eager"),
            ]
            for r in records
        ],
    )
