"""Brings what format version 1 stored up to today's format.

Version 1 left some numbers in the code. They are written out here, and must never change.
"""

from typing import Any

import torch
from torch import Tensor

from order_calib.storage import version_2

# Where the classes of a version 1 pickle stood. Those of `oc.nn` have not moved.
CLASSES = {
    "order_calib.fitting.calibrator": ["Calibrator"],
    "order_calib.fitting.blend": ["Blend", "RankNetwork"],
    "order_calib.fitting.ensemble": ["Ensemble"],
    "order_calib.fitting.baselines": ["Affine", "Unconstrained"],
    "order_calib.fitting.report": ["Report"],
}


def added_keywords(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    match kind:
        case "Calibrator":
            added = {"multilabel": False, "mask_doublings": 0, "class_names": None}
            return added | version_2.ADDED_TO_CALIBRATOR
        case "Blend":
            return {
                "value_ranks": [rank for rank in (0, 1, 2, 4, 8) if rank < old["num_knots"]],
                "gap_ranks": [rank for rank in (1, 2, 4, 8, 15) if rank < old["num_knots"]],
                "tail_reach": 2.0,
                "shortest_gap": 1e-3,
                "feature_limit": 5.0,
            }
        case "RankNetwork":
            return {"controls": min(5, old["num_slopes"]) + 1}
        case "Ensemble" | "Unconstrained":
            return {"spread": 4.0, "share": 1.0}
    return {}


def added_tensors(kind: str) -> dict[str, Tensor]:
    return {"_extra_state": torch.tensor(0, device="cpu")} if kind == "Calibrator" else {}


def migrate(architecture: Any) -> Any:
    if isinstance(architecture, list):
        return [migrate(item) for item in architecture]
    if not isinstance(architecture, dict):
        return architecture
    fields = {name: migrate(value) for name, value in architecture.items()}
    return fields | added_keywords(fields["module"], fields)
