import torch

import order_calib as oc
from tools.cost.workloads import Case

INTEGRALS, NODES = 64, 51


def integration(hidden: int, budget: float) -> Case:
    def call() -> torch.Tensor:
        g = oc.nn.Integrand((hidden, hidden), context_features=1)
        upper = torch.randn(INTEGRALS, requires_grad=True)
        return oc.integrate(g, upper, context=torch.randn(INTEGRALS, 1))

    return Case(f"integrate-{hidden}", INTEGRALS * NODES, budget, call)


CASES = [integration(10, 0.65), integration(50, 3), integration(100, 10)]
