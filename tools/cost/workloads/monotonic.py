import torch

import order_calib as oc
from tools.cost.workloads import Case

ELEMENTS, MOST_ELEMENTS = 64, 2**18


def monotonic(hidden: int, budget: float) -> Case:
    def call(rows: int) -> torch.Tensor:
        f = oc.nn.Monotonic((hidden, hidden), context_features=1)
        # Normal quantiles in place of a sample, because the farthest element sets a block's work.
        x = torch.special.ndtri((torch.arange(ELEMENTS) + 0.5) / ELEMENTS)
        return f(x.repeat(rows // ELEMENTS, 1).requires_grad_(), torch.randn(ELEMENTS, 1))

    name = f"monotonic-{hidden}"
    return Case(name, call, ELEMENTS, 1, budget, MOST_ELEMENTS, needs_whole_forward=True)


CASES = [monotonic(10, 30.9), monotonic(50, 139.5)]
