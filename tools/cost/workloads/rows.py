import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from tools.cost.workloads import Case, normal


def variant(
    name: str,
    shape: tuple[int, ...],
    budget: float,
    *,
    scores: Callable[[Tensor], Tensor] = lambda logits: logits,
    shared: bool = False,
    **options: Any,
) -> Case:
    def call(rows: int) -> Tensor:
        x = scores(3 * normal(rows, *shape[1:]))
        m = torch.ones(shape[1] if shared else x.shape)
        return oc.order_preserving(x.requires_grad_(), m.requires_grad_(), dim=1, **options)

    return Case(name, call, shape[0], math.prod(shape[1:]), budget)


def op(rows: int, width: int, budget: float) -> Case:
    return variant(f"op-{width}", (rows, width), budget)


def probabilities(rows: int, width: int, budget: float) -> Case:
    name = f"probabilities-{width}"
    return variant(name, (rows, width), budget, scores=lambda logits: logits.softmax(1))


CASES = [
    op(2048, 2, 0.238),
    op(2048, 3, 0.222),
    op(2048, 4, 0.168),
    op(2048, 5, 0.362),
    op(2048, 8, 0.21),
    op(1024, 10, 0.19),
    op(512, 17, 0.234),
    op(256, 100, 0.212),
    op(128, 129, 0.3),
    op(16, 257, 0.325),
    op(16, 1000, 0.212),
    op(4, 4096, 0.254),
    op(2, 8192, 0.288),
    op(2, 50257, 0.81),
    probabilities(1024, 10, 0.194),
    probabilities(256, 100, 0.216),
    probabilities(16, 1000, 0.217),
    probabilities(4, 4096, 0.258),
    probabilities(2, 50257, 0.81),
    variant("softplus-100", (256, 100), 0.298, activation="softplus"),
    variant("shared-m-10", (1024, 10), 0.202, shared=True),
    variant("shared-m-1000", (16, 1000), 0.228, shared=True),
    variant("segmentation-21", (2, 21, 256), 0.248),
    variant("segmentation-150", (2, 150, 64), 0.412),
]
