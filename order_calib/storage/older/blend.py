"""The map that files of format version 1 hold where `RankSlopes` stands today. No fit makes one.

A row is seen at a few ranks, its knots, and every gap between two knots has the same slope. That
slope is a convex blend of the temperature's, DIAG's and those of small networks.

The constructors only say what shape each tensor has. A file gives it its type and its values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.nn.diagonal import FrozenDiagonal, secants
from order_calib.nn.sorted_map import SortedMap
from order_calib.reference.modules import UNIT_SLOPE, without_masks
from order_calib.runtime import checks
from order_calib.runtime.precision import without_autocast


class RankNetwork(nn.Module):
    """Slopes from a row's features. The first two classes shift its layers, if it has slots.

    A slot is a row of the tables of shifts, which several classes may share.
    """

    slot_of_class: Tensor
    basis: Tensor

    def __init__(
        self,
        num_slopes: int,
        num_features: int,
        width: int,
        num_classes: int,
        num_slots: int,
        controls: int,
    ) -> None:
        super().__init__()
        self.num_slopes = num_slopes
        self.num_features = num_features
        self.width = width
        self.num_classes = num_classes
        self.num_slots = num_slots
        self.controls = controls
        for layer, inputs, outputs in [("first", num_features, width), ("last", width, controls)]:
            setattr(self, layer, nn.Parameter(torch.zeros(outputs, inputs)))
            setattr(self, f"{layer}_bias", nn.Parameter(torch.zeros(outputs)))
            if num_slots:
                setattr(self, f"{layer}_shifts", nn.Parameter(torch.zeros(2 * num_slots, outputs)))
        if num_slots:
            self.register_buffer("slot_of_class", torch.zeros(num_classes))
        self.register_buffer("basis", torch.zeros(num_slopes, controls))

    def forward(self, features: Tensor, first_two: Tensor) -> Tensor:
        def layer(name: str, x: Tensor) -> Tensor:
            weight, bias = (getattr(self, name + part).to(x.dtype) for part in ("", "_bias"))
            out = functional.linear(x, weight, bias)
            if not self.num_slots:
                return out
            first, second = self.slot_of_class[first_two].unbind(-1)
            shifts = getattr(self, f"{name}_shifts").to(x.dtype)
            return out + (shifts[first] + shifts[second + self.num_slots])

        controls = layer("last", layer("first", features).relu())
        return functional.softplus(controls @ self.basis.to(features.dtype).T + UNIT_SLOPE)


class Blend(SortedMap):
    """Without a diagonal or networks, this is temperature scaling in strict order.

    Attributes:
        value_ranks, gap_ranks: The knots whose values, and whose depths, are features.
        feature_limit: How far out a feature may lie.
        tail_reach: How far under a head its last knot lies, in temperatures.
        shortest_gap: The shortest gap that has a secant, in temperatures.
        shares: Those of the temperature, of the diagonal if there is one, and of each network.
        ranks, knot_weights: Each knot's rank, and its share of the row.
        segments: The knot above each rank's gap.
    """

    zero_top = True
    log_slope: Tensor
    shares: Tensor
    ranks: Tensor
    segments: Tensor
    knot_weights: Tensor
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(
        self,
        num_classes: int,
        dim: int,
        head: int | None,
        num_knots: int,
        diagonal: FrozenDiagonal | None,
        networks: Sequence[RankNetwork],
        value_ranks: Sequence[int],
        gap_ranks: Sequence[int],
        tail_reach: float,
        shortest_gap: float,
        feature_limit: float,
    ) -> None:
        super().__init__(num_classes, dim, head)
        checks.check_count("num_knots", num_knots, 0, 2 * checks.MAX_HEAD)
        self.num_knots = num_knots
        self.diagonal = diagonal
        self.networks = nn.ModuleList(networks)
        self.value_ranks = value_ranks
        self.gap_ranks = gap_ranks
        self.tail_reach = tail_reach
        self.shortest_gap = shortest_gap
        self.feature_limit = feature_limit
        self.register_buffer("log_slope", torch.zeros(()))
        if num_knots:
            num_features = len(value_ranks) + len(gap_ranks) + 3
            sizes = {
                "shares": 1 + (diagonal is not None) + len(networks),
                "ranks": self.head or num_knots,
                "knot_weights": num_knots,
                "segments": self.head or num_classes,
                "feature_mean": num_features,
                "feature_scale": num_features,
            }
            for name, size in sizes.items():
                self.register_buffer(name, torch.zeros(size))

    def _features(self, scaled: Tensor) -> Tensor:
        """From the knots' values in temperatures. Its numbers only keep the arithmetic finite."""
        weights = self.knot_weights.to(scaled.dtype)
        top = scaled[..., :1]
        depths = top - scaled
        mean = (depths * weights).sum(-1, keepdim=True)
        spread = (((depths - mean).square() * weights).sum(-1, keepdim=True) + 1e-6).sqrt()
        # The log-odds against the predicted class.
        rest = ((-depths[..., 1:]).clamp(min=-60).exp() * weights[1:]).sum(-1, keepdim=True)
        odds = (rest / weights[0]).clamp(min=1e-30).log()
        # Indexing with a list would copy it to the device, and wait.
        values = [scaled.narrow(-1, rank, 1) for rank in self.value_ranks]
        gaps = [depths.narrow(-1, rank, 1).log1p() for rank in self.gap_ranks]
        features = torch.cat([*values, *gaps, top - mean, spread, odds.asinh()], -1)
        features = (features - self.feature_mean) / self.feature_scale
        return features.clamp(-self.feature_limit, self.feature_limit).to(scaled.dtype)

    def slopes(self, x: Tensor, values: Tensor, indices: Tensor) -> Tensor:
        slope = self.log_slope.to(values.dtype).exp()
        if not self.num_knots:
            return slope.expand_as(values)
        with without_autocast(values):
            knots = without_masks(values.index_select(-1, self.ranks))
            if self.head:  # one more knot under it stands for the tail
                knots = torch.cat([knots, knots[..., -1:] - self.tail_reach / slope], -1)
            parts = []
            if self.diagonal is not None:
                parts.append(secants(self.diagonal, knots, slope, self.shortest_gap))
            if self.networks:
                # A head of one has only the first class, twice.
                first_two = indices[..., :2].expand(*indices.shape[:-1], 2).long()
                features = self._features(knots * slope)
                parts += [network(features, first_two) for network in self.networks]
        shares = self.shares.to(values.dtype) * slope
        blended = shares[0] + (torch.stack(parts, -1) * shares[1:]).sum(-1)
        return blended.gather(-1, self.segments.expand_as(indices))
