"""Redraws the worked row of docs/method.md."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import order_calib as oc

PATH = Path(__file__).resolve().parents[1] / "docs" / "images" / "method.png"
NAMES, LOGITS, M = "ABCD", [1.0, 6, 2, -1], [0.25, 1, 1.5, 0]


def draw_row(axes: Any, title: str, row: Tensor, classes: list[int], gaps: list[str]) -> None:
    heights = row[classes].tolist()
    for place, (number, height) in enumerate(zip(classes, heights, strict=True)):
        axes.hlines(height, place - 0.4, place + 0.4, f"C{number}", linewidth=5)
        axes.text(place, height + 0.25, f"{height:g}", ha="center")
    for place, text in enumerate(gaps):
        high, low = heights[place : place + 2]
        arrow = {"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0, "color": "dimgrey"}
        axes.annotate("", (place + 0.5, low), (place + 0.5, high), arrowprops=arrow)
        axes.text(
            place + 0.4, (high + low) / 2 - 0.1, text, ha="right", va="center", color="dimgrey"
        )
    axes.set(title=title, xlim=(-0.9, len(classes) - 0.4), ylim=(-5.8, 7))
    axes.set_xticks(range(len(classes)), [NAMES[number] for number in classes])


def main() -> None:
    x, m = torch.tensor(LOGITS), torch.tensor(M)
    f, (values, order) = oc.order_preserving(x, m), oc.sort(x)
    gaps, ranked, given = (-values.diff()).tolist(), order.tolist(), list(range(len(x)))
    scaled = [f"{gap:g} × {slope:g}" for gap, slope in zip(gaps, M, strict=False)]
    figure = oc.plots.new_figure(10, 4)
    panels = figure.subplots(1, 4, sharey=True)
    draw_row(panels[0], "The logits", x, given, [])
    draw_row(panels[1], "1. Sort", x, ranked, [f"{gap:g}" for gap in gaps])
    draw_row(panels[2], "2. Scale the gaps, add up", f, ranked, scaled)
    draw_row(panels[3], "3. Unsort", f, given, [])
    panels[0].set_ylabel("Logit")
    figure.supxlabel("Class", fontsize="medium")
    figure.savefig(PATH)


if __name__ == "__main__":
    main()
