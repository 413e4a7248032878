"""The fixed panels of a monotonic network. csrc/core/panels.h is the same in C++, with the reasons.

Distances and integrals count away from zero, on either side, so they are never negative.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Panels have one width up to 2, and the width then doubles at each power of two up to this one.
_OCTAVES = 14
# Two nodes a panel, so normal inputs, which end before 2.5, take about `steps` nodes at most.
_STEPS_A_PANEL = 5
# The first width is a whole number of these parts of 1, so that every edge is exact in float32.
_PARTS = 2**13


class Grid(NamedTuple):
    """Where the panels lie: `density` in each octave, and `panel_width` wide next to zero."""

    density: int
    panel_width: float
    last_edge: float


def grid_for(steps: int) -> Grid:
    density = (steps + _STEPS_A_PANEL - 1) // _STEPS_A_PANEL
    panel_width = (_PARTS + density - 1) // density / _PARTS
    return Grid(density, panel_width, density * panel_width * 2**_OCTAVES)


def count_panels(grid: Grid) -> int:
    return (_OCTAVES + 1) * grid.density


def nodes(grid: Grid, like: Tensor) -> Tensor:
    """The edges and, between them, the middles of the panels."""
    an_octave = 2 * grid.density
    index = torch.arange(2 * count_panels(grid) + 1, device=like.device)
    doublings = (index // an_octave - 1).clamp(min=0)
    halves = (index - doublings * an_octave) * 2**doublings
    return halves.to(like.dtype) * (grid.panel_width / 2)


def simpson(left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
    return (left + right + 4 * middle) / 6


def least(like: Tensor) -> float:
    """A floor for divisors, under which a quotient's gradient would overflow."""
    return 64 * torch.finfo(like.dtype).tiny


class Panel(NamedTuple):
    """The panel in which each element lies. Past the last edge it is a line of slope `left`."""

    start: Tensor
    width: Tensor  # 1 on the line
    is_line: Tensor
    total: Tensor  # the integral up to the start
    next_total: Tensor
    left: Tensor
    mean: Tensor
    right: Tensor

    def ends(self) -> tuple[Tensor, Tensor]:
        """The integrand at both edges, as multiples of its mean."""
        mean = self.mean.clamp(min=least(self.mean))
        return self.left / mean, self.right / mean

    def integral(self, distance: Tensor) -> Tensor:
        """In a form that never decreases in floating point, and is not to be differentiated."""
        a, b = self.ends()
        along = distance - self.start
        rest = self.width - along
        crossed = self.width * self.mean / (1 + (rest / along + b) / (along / rest + a))
        inside = torch.minimum(self.total + crossed, self.next_total)
        line = self.total + torch.where(self.left == 0, 0.0, self.left * along)
        return torch.where(self.is_line, line, inside)

    def smooth(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The integral and its slope, in a form that has derivatives at the edges too."""
        a, b = self.ends()
        along = distance - self.start
        done = torch.where(self.is_line, 0.0, along / self.width)
        rest = 1 - done
        both = done * rest
        divisor = 1 + (a + b - 2) * both
        crossed = self.width * self.mean * (done * done + a * both) / divisor
        slope = self.mean * (b * done * done + 2 * both + a * rest * rest) / (divisor * divisor)
        return (
            self.total + torch.where(self.is_line, self.left * along, crossed),
            torch.where(self.is_line, self.left, slope),
        )

    def solve(self, integral: Tensor) -> Tensor:
        """The distance at which the integral has this value, or else the nearer edge."""
        a, b = self.ends()
        missing = (integral - self.total).clamp(min=0)
        share = (missing / (self.width * self.mean)).clamp(max=1)
        linear = a * (1 - share) - b * share
        far = (linear * linear + 4 * share * (1 - share)).sqrt() + linear.abs()
        done = torch.where(linear >= 0, 2 * share / (2 * share + far), far / (far + 2 - 2 * share))
        done = torch.where(missing == 0, 0.0, torch.where(share == 1, 1.0, done))
        return self.start + torch.where(self.is_line, missing / self.left, done * self.width)
