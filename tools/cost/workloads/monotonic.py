import torch

import order_calib as oc
from tools.cost.workloads import Case

ELEMENTS = 64


def monotonic(hidden: int, budget: float) -> Case:
    def call() -> torch.Tensor:
        f = oc.nn.Monotonic((hidden, hidden), context_features=1)
        # Normal quantiles in place of a sample, because the farthest element sets a block's work.
        x = torch.special.ndtri((torch.arange(ELEMENTS) + 0.5) / ELEMENTS)
        return f(x.requires_grad_(), torch.randn(ELEMENTS, 1))

    return Case(f"monotonic-{hidden}", ELEMENTS, budget, call)


CASES = [monotonic(10, 32), monotonic(50, 150)]
