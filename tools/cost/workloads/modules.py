import torch

import order_calib as oc
from tools.cost.workloads import Case


def invariant(name: str, rows: int, width: int, budget: float, head: int | None = None) -> Case:
    def call() -> torch.Tensor:
        x = (3 * torch.randn(rows, width)).requires_grad_()
        return oc.nn.OrderInvariant(width, head=head)(x)

    return Case(f"{name}-{width}", rows * width, budget, call)


CASES = [
    invariant("module", 1024, 10, 3.15),
    invariant("module", 128, 100, 1.65),
    invariant("module", 16, 1000, 0.53),
    invariant("head", 2, 50257, 0.13, head=32),
]
