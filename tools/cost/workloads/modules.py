import torch

import order_calib as oc
from tools.cost import model
from tools.cost.workloads import Case, normal

HIDDEN = (50, 50)
# Every block then takes several turns, and the narrowest rows still fit in memory.
MOST_ROWS = 2**18


def module(
    name: str,
    rows: int,
    width: int,
    budget: float,
    *,
    fused: bool = True,
    kind: type[torch.nn.Module] = oc.nn.OrderInvariant,
    hidden: tuple[int, ...] = HIDDEN,
    head: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Case:
    """Without `fused`, a hook makes PyTorch run the network, as past the kernel's limits."""

    def call(rows: int) -> torch.Tensor:
        f = kind(width, hidden, head=head)
        if not fused:
            f.net.register_forward_hook(lambda *_: None)
        return f((3 * normal(rows, width)).to(dtype).requires_grad_())

    seen = head or width
    network = 0 if fused else model.perceptron_estimate((seen, *hidden, seen)) * seen / width
    most_rows = min(MOST_ROWS, model.ELEMENTS // width)
    return Case(f"{name}-{width}", call, rows, width, budget, most_rows, network)


CASES = [
    module("module", 1024, 10, 1.62),
    module("module", 128, 100, 1.38),
    module("unfused", 1024, 10, 0.51, fused=False),
    module("unfused", 128, 100, 0.54, fused=False),
    module("unfused", 64, 256, 0.36, fused=False),
    module("unfused", 16, 1000, 0.39, fused=False),
    module("head", 2, 50257, 0.125, fused=False, head=32),
]
