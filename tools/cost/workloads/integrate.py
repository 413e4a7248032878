import torch

import order_calib as oc
from tools.cost.workloads import Case

INTEGRALS, MOST_INTEGRALS, NODES = 64, 2**18, 51


def integration(hidden: int, budget: float) -> Case:
    def call(rows: int) -> torch.Tensor:
        g = oc.nn.Integrand((hidden, hidden), context_features=1)
        upper = torch.randn(rows, requires_grad=True)
        return oc.integrate(g, upper, context=torch.randn(rows, 1))

    return Case(f"integrate-{hidden}", call, INTEGRALS, NODES, budget, MOST_INTEGRALS)


CASES = [integration(10, 0.65), integration(50, 3), integration(100, 10)]
