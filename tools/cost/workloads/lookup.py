import torch

import order_calib as oc
from tools.cost.workloads import Case, normal

ROWS, WIDTH = 256, 1000


def elementwise(kind: type[torch.nn.Module], budget: float) -> Case:
    def call(rows: int) -> torch.Tensor:
        return kind()((4 * normal(rows, WIDTH)).requires_grad_())

    return Case(kind.__name__.lower(), call, ROWS, WIDTH, budget)


CASES = [elementwise(oc.nn.Diagonal, 0.28), elementwise(oc.nn.Temperature, 0.052)]
