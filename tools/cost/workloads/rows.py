import math
from typing import Any

import torch

import order_calib as oc
from tools.cost.workloads import Case


def op(rows: int, width: int, budget: float) -> Case:
    def call() -> torch.Tensor:
        x, m = 3 * torch.randn(rows, width), torch.rand(rows, width) + 0.5
        return oc.order_preserving(x.requires_grad_(), m.requires_grad_())

    return Case(f"op-{width}", rows * width, budget, call)


def variant(
    name: str, shape: tuple[int, ...], budget: float, *, shared: bool = False, **options: Any
) -> Case:
    def call() -> torch.Tensor:
        x, m = 3 * torch.randn(shape), torch.rand(shape[1] if shared else shape) + 0.5
        return oc.order_preserving(x.requires_grad_(), m.requires_grad_(), dim=1, **options)

    return Case(name, math.prod(shape), budget, call)


CASES = [
    op(2048, 2, 0.25),
    op(1024, 10, 0.23),
    op(512, 17, 0.30),
    op(256, 100, 0.33),
    op(128, 129, 0.43),
    op(16, 257, 0.48),
    op(16, 1000, 0.35),
    op(4, 4096, 0.41),
    op(2, 50257, 0.94),
    variant("softplus-100", (256, 100), 0.40, activation="softplus"),
    variant("shared-m-10", (1024, 10), 0.25, shared=True),
    variant("shared-m-1000", (16, 1000), 0.37, shared=True),
    variant("segmentation-21", (2, 21, 256), 0.30),
    variant("segmentation-150", (2, 150, 64), 0.50),
]
