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
    op(2048, 3, 0.224),
    op(2048, 4, 0.169),
    op(2048, 5, 0.366),
    op(2048, 8, 0.212),
    op(1024, 10, 0.193),
    op(512, 17, 0.238),
    op(256, 100, 0.215),
    op(128, 129, 0.304),
    op(16, 257, 0.33),
    op(16, 1000, 0.215),
    op(4, 4096, 0.258),
    op(2, 8192, 0.292),
    op(2, 50257, 0.824),
    probabilities(1024, 10, 0.196),
    probabilities(256, 100, 0.218),
    probabilities(16, 1000, 0.219),
    probabilities(4, 4096, 0.261),
    probabilities(2, 50257, 0.824),
    variant("softplus-100", (256, 100), 0.303, activation="softplus"),
    variant("shared-m-10", (1024, 10), 0.205, shared=True),
    variant("shared-m-1000", (16, 1000), 0.232, shared=True),
    variant("segmentation-21", (2, 21, 256), 0.252),
    variant("segmentation-150", (2, 150, 64), 0.419),
]
