"""Pictures of calibration. They need matplotlib, which the extra `plot` installs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from order_calib.metrics import Accumulator
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure that needs no screen."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def reliability(
    before: Any, after: Any, labels: Any, *, probabilities: bool = False, **options: Any
) -> "Figure":
    """Reliability diagrams of two sets of logits, over the count of rows in each bin.

    `probabilities` describes `before`. The other keywords are those of `metrics.Accumulator`.
    """
    return reliability_of(
        {
            "Before": Accumulator(probabilities=probabilities, **options).update(before, labels),
            "After": Accumulator(**options).update(after, labels),
        }
    )


def reliability_of(totals: Mapping[str, Accumulator]) -> "Figure":
    """One reliability diagram for each titled accumulator."""
    figure = new_figure(4 * len(totals), 5)
    axes = figure.subplots(
        2, len(totals), sharex=True, sharey="row", height_ratios=[3, 1], squeeze=False
    )
    for (title, total), upper, lower in zip(totals.items(), *axes, strict=True):
        weight, confidence, correct = (sums.numpy() for sums in total.top_label_bins())
        filled, width = weight > 0, 1 / total.bins
        centres = (filled.nonzero()[0] + 0.5) * width
        accuracy, claimed = correct[filled] / weight[filled], confidence[filled] / weight[filled]
        upper.bar(centres, accuracy, width, edgecolor="white", label="Accuracy")
        upper.plot(
            centres, claimed, "_", color="C3", markersize=14, markeredgewidth=2, label="Confidence"
        )
        upper.plot([0, 1], [0, 1], ":", color="grey")
        upper.set(
            title=f"{title}: ECE {total.ece():.2%}, NLL {total.nll():.4f}",
            xlim=(0, 1),
            ylim=(0, 1.02),
        )
        lower.bar(centres, weight[filled], width, color="grey", edgecolor="white", log=True)
        lower.set_xlabel("Confidence")
    axes[0, 0].set_ylabel("Share of rows that are right")
    axes[0, 0].legend(loc="upper left")
    axes[1, 0].set_ylabel("Rows")
    return figure


def diagonal(module: torch.nn.Module) -> "Figure":
    """The curve of a `Diagonal`, or of a calibrator that holds one, and its slope."""
    found = [m for m in module.modules() if isinstance(m, Diagonal | FrozenDiagonal)]
    if not found:
        raise ValueError('There is no DIAG curve in this module. Fit with method="diag".')
    frozen = found[0].freeze() if isinstance(found[0], Diagonal) else found[0]
    values, slopes = frozen.table[1:].detach().double().cpu().unbind(1)
    knots = torch.linspace(*frozen.bounds, len(values))
    figure = new_figure(8, 3.5)
    left, right = figure.subplots(1, 2)
    left.plot(knots, values, label="DIAG")
    left.plot(knots, knots * slopes[-1], ":", color="grey", label="Base slope")
    left.set(xlabel="Logit", ylabel="Calibrated logit")
    left.legend()
    right.plot(knots[:-1], slopes[:-1])
    right.axhline(float(slopes[-1]), linestyle=":", color="grey")
    right.set(xlabel="Logit", ylabel="Slope", ylim=(0, None))
    return figure
