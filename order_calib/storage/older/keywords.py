"""Supplies what earlier versions of the format did not store.

Those versions left some numbers in the code. They are written out here, and must never change.
"""

from typing import Any

import torch
from torch import Tensor


def added_keywords(kind: str, stored: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a module of this kind has gained since version 1."""
    match kind:
        case "Calibrator":
            return {
                # In version 2
                "multilabel": False,
                "mask_doublings": 0,
                "class_names": None,
                # In version 3
                "proportions": None,
                "lookalike_share": None,
                # In version 4
                "score_column": _column_in_the_class_names(stored),
            }
        case "Blend":
            return {
                "value_ranks": [rank for rank in (0, 1, 2, 4, 8) if rank < stored["num_knots"]],
                "gap_ranks": [rank for rank in (1, 2, 4, 8, 15) if rank < stored["num_knots"]],
                "tail_reach": 2.0,
                "shortest_gap": 1e-3,
                "feature_limit": 5.0,
            }
        case "RankNetwork":
            return {"controls": min(5, stored["num_slopes"]) + 1}
        case "Ensemble" | "Unconstrained":
            return {"spread": 4.0, "share": 1.0}
    return {}


def _column_in_the_class_names(stored: dict[str, Any]) -> str | None:
    """The command named the classes of one score after its column, as in "not svm" and "svm".

    The names stay, since a user may have chosen the same for the classes themselves.
    """
    match stored.get("class_names"):
        case [negative, positive] if stored["binary"] and negative == f"not {positive}":
            return positive
    return None


def added_tensors(kind: str) -> dict[str, Tensor]:
    """The tensors that a module of this kind has gained since version 1."""
    return {"_extra_state": torch.tensor(0, device="cpu")} if kind == "Calibrator" else {}
