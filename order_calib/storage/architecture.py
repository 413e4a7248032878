"""Describes a module as plain data, and builds it again from that."""

from typing import Any

import torch
from torch import Tensor

from order_calib import nn
from order_calib.maps.baselines import Affine, Unconstrained
from order_calib.maps.built import built
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.class_stage import ClassStage
from order_calib.maps.curves import Curves
from order_calib.maps.ensemble import Ensemble
from order_calib.maps.proportions import Proportions
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.storage.older.blend import Blend, RankNetwork
from order_calib.storage.older.keywords import added_keywords, added_tensors

_MAX_MODULES = 256

# Each kind of module, with the attributes that rebuild it when they are passed as keywords.
KEYWORDS: dict[type[torch.nn.Module], list[str]] = {
    kind: keywords.split()
    for kind, keywords in {
        Calibrator: "map num_classes dim binary probabilities multilabel mask_doublings "
        "class_names proportions lookalike_share score_column",
        Proportions: "choices classes adapted slope",
        RankSlopes: "num_classes head sizes by_class",
        Curves: "num_labels num_knots",
        ClassStage: "first full",
        Ensemble: "num_classes dim head members spread share",
        Affine: "num_classes dim kind",
        Unconstrained: "num_classes dim hidden count spread share",
        Blend: "num_classes dim head num_knots diagonal networks value_ranks gap_ranks tail_reach "
        "shortest_gap feature_limit",
        RankNetwork: "num_slopes num_features width num_classes num_slots controls",
        nn.Temperature: "dim",
        nn.FrozenDiagonal: "panels first_knot exponent dim",
        nn.Diagonal: "hidden dim bounds panels slope activation",
        nn.OrderInvariant: "num_classes hidden dim head",
        nn.OrderPreserving: "num_classes hidden dim head",
        nn.Monotonic: "hidden context_features steps activation",
    }.items()
}
BY_NAME = {kind.__name__: kind for kind in KEYWORDS}


def describe(value: Any) -> Any:
    """A module as the name of its kind and its keywords, which may hold more modules."""
    if isinstance(value, torch.nn.ModuleList):
        return [describe(module) for module in value]
    if not isinstance(value, torch.nn.Module):
        return value
    if type(value) not in KEYWORDS:
        raise TypeError(f"The calibrator holds a {type(value).__name__}, which cannot be saved.")
    fields = {name: describe(getattr(value, name)) for name in KEYWORDS[type(value)]}
    return {"module": type(value).__name__, **fields}


def rebuild(architecture: Any, tensors: dict[str, Tensor]) -> Any:
    """The module that `describe` described, in this version of the format or an earlier one.

    It takes no memory beyond `tensors`, whatever sizes the architecture claims.
    """
    budget = iter(range(_MAX_MODULES))

    def make(value: Any) -> Any:
        if isinstance(value, list):
            return [make(item) for item in value]
        if not isinstance(value, dict):
            return value
        if next(budget, None) is None:
            raise ValueError(f"It asks for more than {_MAX_MODULES} modules.")
        kind = BY_NAME[value["module"]]
        fields = added_keywords(kind.__name__, value) | value
        return kind(**{name: make(fields[name]) for name in KEYWORDS[kind]})

    return built(lambda: make(architecture), added_tensors(architecture["module"]) | tensors)
