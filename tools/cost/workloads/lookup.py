import torch

import order_calib as oc
from tools.cost.workloads import Case


def logits() -> torch.Tensor:
    return (4 * torch.randn(256, 1000)).requires_grad_()


CASES = [
    Case("diagonal", 256_000, 0.32, lambda: oc.nn.Diagonal()(logits())),
    Case("temperature", 256_000, 0.10, lambda: oc.nn.Temperature()(logits())),
]
