from typing import Any

import torch

import order_calib as oc
from order_calib.maps.class_stage import ClassStage
from order_calib.maps.curves import Curves
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import Sizes
from tools.cost.workloads import Case, normal

SEGMENTS, RAMP_KNOTS, GAP_RAMPS, CLASS_GAPS, CURVE_KNOTS = 16, [1, 1, 4, 4, 8, 8], 3, 4, 8


def calibrator(width: int, head: int | None = None, stage: bool = False) -> oc.Calibrator:
    last = (head or width) - 1
    sizes = Sizes(min(SEGMENTS, last), len(RAMP_KNOTS), GAP_RAMPS, CLASS_GAPS)
    slopes = RankSlopes(width, head, sizes, by_class=True).requires_grad_(False)
    ranks = torch.linspace(0, last, sizes.segments + 1).round().long()
    slopes.knots.copy_(torch.cat([ranks, torch.tensor(RAMP_KNOTS)]))
    slopes.weights[2] = 1  # no leak
    fitted = ClassStage(slopes, full=True).requires_grad_(False) if stage else slopes
    return oc.Calibrator(fitted, width, -1, False, False)


def rows(name: str, count: int, width: int, budget: float, **options: Any) -> Case:
    def call(count: int) -> torch.Tensor:
        return calibrator(width, **options).predict_proba(3 * normal(count, width))

    return Case(f"{name}-{width}", call, count, width, budget)


def gradient(count: int, width: int, budget: float) -> Case:
    def call(count: int) -> torch.Tensor:
        return calibrator(width)((3 * normal(count, width)).requires_grad_())

    return Case(f"serve-gradient-{width}", call, count, width, budget)


def scores(count: int, labels: int, budget: float) -> Case:
    def call(count: int) -> torch.Tensor:
        curves = Curves(labels, CURVE_KNOTS).requires_grad_(False)
        calibrator = oc.Calibrator(curves, labels, -1, False, False, multilabel=True)
        return calibrator.predict_proba(3 * normal(count, labels))

    return Case("serve-scores", call, count, labels, budget)


CASES = [
    rows("serve", 1024, 10, 0.278),
    rows("serve", 256, 100, 0.225),
    rows("serve", 16, 1000, 0.197),
    rows("serve", 2, 50257, 0.159, head=32),
    rows("serve-stage", 1024, 10, 0.82, stage=True),
    scores(1024, 20, 0.197),
    gradient(1024, 10, 0.8),
    gradient(16, 1000, 0.97),
]
