import torch

import order_calib as oc
from tools.cost import model
from tools.cost.workloads import Case, normal

HIDDEN = (50, 50)


def module(
    name: str,
    rows: int,
    width: int,
    budget: float,
    *,
    fused: bool = True,
    hidden: tuple[int, ...] = HIDDEN,
    head: int | None = None,
) -> Case:
    def call(rows: int) -> torch.Tensor:
        f = oc.nn.OrderInvariant(width, hidden, head=head)
        if not fused:
            f.net.register_forward_hook(lambda *_: None)
        return f((3 * normal(rows, width)).requires_grad_())

    seen = head or width
    beside = 0 if fused else model.perceptron_estimate((seen, *hidden, seen)) * seen / width
    return Case(f"{name}-{width}", call, rows, width, budget, pytorch_estimate=beside)


CASES = [
    module("module", 1024, 10, 3.15),
    module("module", 128, 100, 1.65),
    module("unfused", 1024, 10, 1, fused=False),
    module("unfused", 128, 100, 1, fused=False),
    module("unfused", 64, 256, 1, fused=False),
    module("unfused", 16, 1000, 0.53, fused=False),
    module("head", 2, 50257, 0.13, fused=False, head=32),
]
