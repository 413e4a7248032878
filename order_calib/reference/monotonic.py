"""A monotonic network of any positive integrand, in plain PyTorch."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from order_calib.reference import quadrature
from order_calib.reference.panels import Grid, Panel, count_panels, grid_for, least, nodes, simpson

# "both" gives the value and the derivative along a new first axis.
Result = Literal["value", "derivative", "both", "inverse"]

# The orders of derivatives that the inverse has.
_INVERSE_ORDERS = 2
# kFlatRise and kHalvings in csrc/core/monotonic.h.
_FLAT_RISE = 4096
_HALVINGS = 14


def monotonic(
    integrand: quadrature.Function,
    result: Result,
    steps: int,
    x: Tensor,
    affine: Tensor,
    floor: Tensor,
    context: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """`offset + scale * ∫₀ˣ (integrand + floor)`, its derivative, both, or its inverse at `x`.

    `affine` holds the offset and the scale's logarithm for each context. It and `context`
    broadcast to `x` but for their last axis. `rows` is `equal_rows`, in the shape of `x`.
    """
    shape = x.shape
    x = x.reshape(-1)
    affine = torch.stack([affine[..., 0], affine[..., 1].exp()], -1)
    offset, scale = affine.expand(*shape, 2).reshape(-1, 2).unbind(1)
    if context is not None and rows is not None:
        rows = rows.reshape(-1)
        shared = affine.detach().reshape(-1, 2).index_select(0, rows)
        offset = _with_values(offset, shared[:, 0])
        scale = _with_values(scale, shared[:, 1])
        context = context.expand(*shape, context.shape[-1]).reshape(-1, context.shape[-1])

    is_negative = x < (offset if result == "inverse" else 0)
    side = 1 - 2 * is_negative.to(x.dtype)
    table = _Table(integrand, floor, grid_for(steps), side, context, rows)
    if result == "inverse":
        return (side * _invert(table, side * x, side * offset, scale)).view(shape)

    distance = side * x
    table.extend(table.panels_up_to(distance))
    index = table.search(lambda edge: table.edges.index_select(0, edge) <= distance)
    integral, slope = table.panel(index).smooth(distance)
    derivative = (scale * slope).view(shape)
    if result == "derivative":
        return derivative
    integral = _with_values(integral, table.shared_panel(index).integral(distance.detach()))
    value = (side * (scale * integral + side * offset)).view(shape)
    return value if result == "value" else torch.stack([value, derivative])


def _with_values(differentiable: Tensor, values: Tensor) -> Tensor:
    zero = differentiable - differentiable.detach()
    return values.detach() + torch.where(zero == 0, zero, 0.0)


def _invert(table: "_Table", goal: Tensor, base: Tensor, scale: Tensor) -> Tensor:
    """The least distance at which `scale * integral + base` reaches `goal`."""

    def falls_short(edge: Tensor) -> Tensor:
        # Rounded as the forward pass rounds, so that a value that it gave always has a root.
        return scale * table.shared_total(edge) + base < goal

    can_read = quadrature.can_read(goal)
    table.extend(table.grid.density if can_read else table.most)
    while table.count < table.most:
        last = torch.full_like(table.own, table.count)
        if not (falls_short(last) & goal.isfinite()).any():
            break
        table.extend(table.count + table.grid.density)

    index = table.search(falls_short)
    root = _solve(table.shared_panel(index), goal.detach(), base.detach(), scale.detach())
    found = root.isfinite() & goal.isfinite()

    # Newton steps of no length: each gives the root one more order of its derivatives.
    panel = table.panel(index)
    root = torch.where(found, root, panel.start)
    goal = torch.where(found, goal, 0.0)
    slope = (scale * panel.smooth(root)[1]).detach().clamp(min=least(root))
    for _ in range(_INVERSE_ORDERS):
        miss = goal - base - scale * panel.smooth(root)[0]
        root = _with_values(root + (miss - miss.detach()) / slope, root)
    return torch.where(found, root, torch.nan)


def _solve(panel: Panel, goal: Tensor, base: Tensor, scale: Tensor) -> Tensor:
    """The root inside `panel`: in closed form, or by halving where rounding makes it a stretch."""
    root = panel.solve((goal - base) / scale)
    rounding = torch.finfo(goal.dtype).eps * (goal.abs() + base.abs())
    is_flat = (scale * (panel.next_total - panel.total) < _FLAT_RISE * rounding) & ~panel.is_line
    if not quadrature.can_read(goal) or is_flat.any():
        near, far = panel.start, panel.start + panel.width
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            falls_short = scale * panel.integral(middle) + base < goal
            near, far = (
                torch.where(falls_short, middle, near),
                torch.where(falls_short, far, middle),
            )
        root = torch.where(is_flat, far, root)
    return torch.where(goal == base, 0.0, root)


class _Table:
    """The integrand at the nodes of the first `count` panels, with a column for each curve.

    A curve is a context and a side of zero. Gradients go through an element's `own` column, and
    values come from the `shared` one, which all elements on the same curve read.
    """

    def __init__(
        self,
        integrand: quadrature.Function,
        floor: Tensor,
        grid: Grid,
        side: Tensor,
        context: Tensor | None,
        rows: Tensor | None,
    ) -> None:
        self.integrand = integrand
        self.floor = floor
        self.grid = grid
        self.context = context
        self.nodes = nodes(grid, side)
        self.edges = self.nodes[::2]
        self.count = 0
        self.most = count_panels(grid)
        self.parts: list[Tensor] = []
        is_negative = (side < 0).long()
        if rows is None:
            self.sides = 1 - 2 * torch.arange(2, dtype=side.dtype, device=side.device)
            self.own = self.shared = is_negative
        else:
            self.sides = side
            self.own = torch.arange(side.shape[0], device=side.device)
            curves = 2 * rows + is_negative
            chosen = self.own.repeat(2).scatter(0, curves, self.own)
            self.shared = chosen.index_select(0, curves)

    def panels_up_to(self, distance: Tensor) -> int:
        if not quadrature.can_read(distance):
            return self.most
        farthest = distance.detach().nan_to_num(0.0).max() if distance.numel() else 0
        return int((self.edges[:-1] <= farthest).sum())

    def extend(self, count: int) -> None:
        first = 2 * self.count + 1 if self.parts else 0
        new = self.nodes[first : 2 * count + 1]
        self.parts.extend(
            quadrature.in_chunks(_evaluate, self.integrand, new, self.sides, self.context)
        )
        self.count = count
        values = torch.cat(self.parts) + self.floor
        self.at_edges = values[::2]
        self.means = simpson(values[:-1:2], values[1::2], values[2::2])
        widths = self.edges[1 : count + 1] - self.edges[:count]
        totals = (widths[:, None] * self.means).cumsum(0)
        self.totals = torch.cat([torch.zeros_like(totals[:1]), totals])

    def search(self, is_passed: Callable[[Tensor], Tensor]) -> Tensor:
        """For each element, the last edge that it has passed, by bisection."""
        index = torch.zeros_like(self.own)
        for bit in reversed(range(self.count.bit_length())):
            further = (index + 2**bit).clamp(max=self.count)
            index = torch.where(is_passed(further), further, index)
        return index

    def shared_total(self, index: Tensor) -> Tensor:
        return _pick(self.totals.detach(), index, self.shared)

    def panel(self, index: Tensor) -> Panel:
        return self._panel(index, lambda table, index: _pick(table, index, self.own))

    def shared_panel(self, index: Tensor) -> Panel:
        return self._panel(index, lambda table, index: _pick(table.detach(), index, self.shared))

    def _panel(self, index: Tensor, pick: Callable[[Tensor, Tensor], Tensor]) -> Panel:
        is_line = index == self.count
        after = (index + 1).clamp(max=self.count)
        start, end = self.edges.index_select(0, index), self.edges.index_select(0, after)
        return Panel(
            start=start,
            width=torch.where(is_line, 1.0, end - start),
            is_line=is_line,
            total=pick(self.totals, index),
            next_total=pick(self.totals, after),
            left=pick(self.at_edges, index),
            mean=pick(self.means, after - 1),
            right=pick(self.at_edges, after),
        )


def _evaluate(
    integrand: quadrature.Function, distances: Tensor, sides: Tensor, context: Tensor | None
) -> Tensor:
    t = distances[:, None] * sides
    return quadrature.evaluate(integrand, t, context).expand_as(t).clamp(min=0)


def _pick(table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return table.reshape(-1).index_select(0, row * table.shape[1] + column)
