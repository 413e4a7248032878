import torch

import order_calib as oc
from tools.cost.workloads import Case

INTEGRALS, MOST_INTEGRALS, NODES = 64, 2**18, 51


def integration(
    hidden: tuple[int, ...],
    budget: float,
    activation: str = "relu",
    dtype: torch.dtype = torch.float32,
) -> Case:
    def call(rows: int) -> torch.Tensor:
        g = oc.nn.Integrand(hidden, context_features=1, activation=activation).to(dtype)
        upper = torch.randn(rows, dtype=dtype, requires_grad=True)
        return oc.integrate(g, upper, context=torch.randn(rows, 1, dtype=dtype))

    return Case(f"integrate-{hidden[0]}", call, INTEGRALS, NODES, budget, MOST_INTEGRALS)


CASES = [integration((10, 10), 0.625), integration((50, 50), 2.93), integration((100, 100), 8.75)]
