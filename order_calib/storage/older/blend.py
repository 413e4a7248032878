"""The map that files of format version 1 hold where `RankSlopes` stands today. No fit makes one.

A row is seen at a few ranks, its knots, and every gap between two knots has the same slope. That
slope is a convex blend of the temperature's, DIAG's and those of small networks.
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
        self.num_slopes, self.num_features, self.width = num_slopes, num_features, width
        self.num_classes, self.num_slots, self.controls = num_classes, num_slots, controls
        self.first = nn.Parameter(torch.zeros(width, num_features))
        self.first_bias = nn.Parameter(torch.zeros(width))
        self.last = nn.Parameter(torch.zeros(controls, width))
        self.last_bias = nn.Parameter(torch.zeros(controls))
        if num_slots:
            self.first_shifts = nn.Parameter(torch.zeros(2 * num_slots, width))
            self.last_shifts = nn.Parameter(torch.zeros(2 * num_slots, controls))
            self.register_buffer("slot_of_class", torch.zeros(num_classes, dtype=torch.int64))
        self.register_buffer("basis", torch.zeros(num_slopes, controls))

    def forward(self, features: Tensor, first_two: Tensor) -> Tensor:
        dtype = features.dtype
        hidden = functional.linear(features, self.first.to(dtype), self.first_bias.to(dtype))
        if self.num_slots:
            first, second = self.slot_of_class[first_two].unbind(-1)
            hidden = hidden + self._shift(self.first_shifts.to(dtype), first, second)
        controls = functional.linear(hidden.relu(), self.last.to(dtype), self.last_bias.to(dtype))
        if self.num_slots:
            controls = controls + self._shift(self.last_shifts.to(dtype), first, second)
        return functional.softplus(controls @ self.basis.to(dtype).T + UNIT_SLOPE)

    def _shift(self, table: Tensor, first: Tensor, second: Tensor) -> Tensor:
        rows = table.index_select(0, first.flatten())
        rows = rows + table.index_select(0, second.flatten() + self.num_slots)
        return rows.view(*first.shape, table.shape[1])


class Blend(SortedMap):
    """Without a diagonal or networks, this is temperature scaling in strict order."""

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
        self.num_knots, self.diagonal, self.networks = num_knots, diagonal, nn.ModuleList(networks)
        # The knots whose values and depths are features, and how far out a feature may lie.
        self.value_ranks, self.gap_ranks, self.feature_limit = value_ranks, gap_ranks, feature_limit
        # In temperatures: how far under a head its last knot lies, and the shortest gap that has a
        # secant.
        self.tail_reach, self.shortest_gap = tail_reach, shortest_gap
        self.register_buffer("log_slope", torch.zeros(()))
        if not num_knots:
            return
        self.num_features = len(value_ranks) + len(gap_ranks) + 3
        # Of the temperature, the diagonal if there is one, and each network.
        self.register_buffer("shares", torch.zeros(1 + (diagonal is not None) + len(networks)))
        # Each knot's rank and share of the row, and the knot above each rank's gap.
        self.register_buffer("ranks", torch.zeros(self.head or num_knots, dtype=torch.int64))
        self.register_buffer("knot_weights", torch.zeros(num_knots))
        self.register_buffer("segments", torch.zeros(self.head or num_classes, dtype=torch.int64))
        self.register_buffer("feature_mean", torch.zeros(self.num_features))
        self.register_buffer("feature_scale", torch.ones(self.num_features))

    def slope(self, like: Tensor) -> Tensor:
        return self.log_slope.to(like.dtype).exp()

    def knots(self, at_ranks: Tensor) -> Tensor:
        """With a head, one more knot under it stands for the tail."""
        knots = without_masks(at_ranks)
        if self.head is None:
            return knots
        return torch.cat([knots, knots[..., -1:] - self.tail_reach / self.slope(knots)], -1)

    def features(self, knots: Tensor) -> Tensor:
        scaled, weights = knots * self.slope(knots), self.knot_weights.to(knots.dtype)
        depths = scaled[..., :1] - scaled
        mean = (depths * weights).sum(-1, keepdim=True)
        spread = (((depths - mean).square() * weights).sum(-1, keepdim=True) + 1e-6).sqrt()
        # The log-odds against the predicted class, compressed.
        rest = ((-depths[..., 1:]).clamp(min=-60).exp() * weights[1:]).sum(-1, keepdim=True)
        odds = (rest / weights[0]).clamp(min=1e-30).log()
        columns = [_pick(scaled, self.value_ranks), _pick(depths, self.gap_ranks).log1p()]
        features = torch.cat([*columns, scaled[..., :1] - mean, spread, odds.asinh()], -1)
        features = (features - self.feature_mean) / self.feature_scale
        return features.clamp(-self.feature_limit, self.feature_limit).to(knots.dtype)

    def slopes(self, x: Tensor, values: Tensor, indices: Tensor) -> Tensor:
        slope = self.slope(values)
        if not self.num_knots:
            return slope.expand_as(values)
        with without_autocast(values):
            knots = self.knots(values.index_select(-1, self.ranks))
            parts = (
                []
                if self.diagonal is None
                else [secants(self.diagonal, knots, slope, self.shortest_gap)]
            )
            if self.networks:
                # A head of one has only the first class, twice.
                first_two = indices[..., :2].expand(*indices.shape[:-1], 2).long()
                features = self.features(knots)
                parts += [network(features, first_two) for network in self.networks]
        shares = self.shares.to(values.dtype) * slope
        blended = shares[0] + (torch.stack(parts, -1) * shares[1:]).sum(-1)
        return blended.gather(-1, self.segments.expand_as(indices))


def _pick(rows: Tensor, columns: Sequence[int]) -> Tensor:
    # Indexing with the list would copy it to the device, and wait.
    return torch.stack([rows[..., column] for column in columns], -1)
