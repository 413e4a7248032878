"""Pictures of calibration. They need matplotlib, which the extra `plot` installs.

Each returns a figure: a new one, which needs no screen, or that of the `ax` that it was given.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib.data.arrays import joined
from order_calib.data.description import Description, reads_rows
from order_calib.data.independence.examples import examples_of
from order_calib.data.reader import Batch
from order_calib.maps.unlabelled import SAID_BY_THE_CALIBRATOR, read_and_serve
from order_calib.metrics import intervals, scoring
from order_calib.metrics.accumulator import NO_INTERVAL
from order_calib.metrics.bins import BINS, Diagram, ece_of
from order_calib.metrics.scoring import Probabilities, Scored
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal
from order_calib.thresholds import ONE_LABEL_AT_A_TIME, answers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Log-odds axes leave out this share of rows at each end.
_OUTERMOST = 0.001
# How near to 0 and 1 they can come: with many rows, and with few.
_NEAREST = 1e-6
_NEAREST_WITH_FEW = 0.01
# They go on for so many units of log-odds past the rows.
_PADDING = 0.5
_MOST_TICKS = {"x": 7, "y": 13}
# The area of the fullest bin's marker, and of the emptiest, in square points.
_LARGEST_MARKER, _SMALLEST_MARKER = 110, 5
# The quantiles of a band's lower edge, line and upper edge, and the steps that it is measured in.
_BAND = (0.05, 0.5, 0.95)
_BAND_STEPS = 30
_MOST_POINTS = 3000


def new_figure(width: float, height: float) -> "Figure":
    """A figure that needs no screen."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


class _Scale(NamedTuple):
    """An axis of probabilities: linear, or in log-odds so that rare positives have room."""

    low: float
    high: float
    log_odds: bool

    @classmethod
    def over(cls, probabilities: Tensor, log_odds: bool, *also: float) -> "_Scale":
        if not log_odds:
            return cls(0.0, 1.0, False)
        ends = [*np.quantile(probabilities.numpy(), [_OUTERMOST, 1 - _OUTERMOST]), *also]
        # No rows can confirm a probability that is rarer than one of them.
        nearest = max(_NEAREST, min(_NEAREST_WITH_FEW, 1 / len(probabilities)))
        low, high = probabilities.new_tensor(ends).logit(nearest).aminmax()
        return cls(float((low - _PADDING).sigmoid()), float((high + _PADDING).sigmoid()), True)

    def edges(self, bins: int) -> Tensor:
        """With the outer ones."""
        steps = torch.arange(bins + 1, dtype=torch.float64, device="cpu") / bins
        if not self.log_odds:
            return steps
        low, high = steps.new_tensor([self.low, self.high]).logit()
        return low.lerp(high, steps).sigmoid()

    def clip(self, values: Tensor) -> np.ndarray:
        return values.clamp(self.low, self.high).numpy()

    def set_on(self, ax: Any, axes: str = "xy") -> None:
        for name in axes:
            if self.log_odds:
                ax.set(**{f"{name}scale": "logit"})
                axis = getattr(ax, f"{name}axis")
                axis.get_major_locator().set_params(nbins=_MOST_TICKS[name])
                axis.set_major_formatter(lambda tick, _: f"{100 * tick:g}%")
                ax.minorticks_off()
            ax.set(**{f"{name}lim": (self.low, self.high)})
        if axes == "xy":
            ax.plot([self.low, self.high], [self.low, self.high], ":", color="grey", zorder=1)


@reads_rows()
def reliability(
    *outputs: Any,
    labels: Any = None,
    ax: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    probabilities: Probabilities = None,
    bins: int = BINS,
    **description: Any,
) -> "Figure":
    """How often claims come true, bin by bin, with 95 % intervals. Larger points hold more rows.

    Call it as `(scores, labels)`, `(before, after, labels)` or `({name: scores}, labels)`. For one
    score a row and multi-label rows, it draws the positive class, on log-odds axes.

    Args:
        ax: One `Axes` for all the outputs, or one for each. By default each gets a new panel, over
            the weight of its bins.

    The other keywords are those of `metrics.compare`.
    """
    if labels is None and outputs:
        outputs, labels = outputs[:-1], outputs[-1]
    if len(outputs) == 1:
        named = _named(outputs[0])
    elif len(outputs) == 2:
        named = {"Before": outputs[0], "After": outputs[1]}
        if probabilities is True:  # a calibrator of probabilities returns logits
            after = Batch(Description(**description), outputs[1], labels, sample_weight)
            alike = all(after.could_be_probabilities(c.scores).all() for c in after.chunks())
            probabilities = {"Before": True, "After": alike}
    else:
        raise TypeError(
            "reliability takes (scores, labels), (before, after, labels) or ({name: scores}, "
            f"labels), and it was given {len(outputs)} sets of scores."
        )
    batches = scoring.read_outputs(
        named, probabilities, labels, sample_weight, groups, **description
    )
    scored = {name: scoring.score_all(batch) for name, batch in batches.items()}
    first, *_ = batches.values()
    examples = examples_of(first)
    probability, happened, weight = joined([rows.claims for rows in scored.values()])
    rate = float((weight * happened).sum() / weight.sum())
    scale = _Scale.over(probability[weight > 0], first.lone_scores, rate)
    edges = scale.edges(bins)
    panels, below = _panels(ax, len(scored))
    for panel in set(panels):
        scale.set_on(panel)
    for i, (name, rows) in enumerate(scored.items()):
        diagram = Diagram.of(rows.claims, examples, edges[1:-1])
        title = _title(name, rows, bins)
        _draw_diagram(panels[i], diagram, scale, f"C{i}", title)
        if panels.count(panels[i]) > 1:
            panels[i].legend(loc="upper left", fontsize="small")
        else:
            panels[i].set_title(title, fontsize="medium")
        if below:
            left = edges[diagram.place].numpy()
            widths = edges.diff()[diagram.place].numpy()
            style = {"align": "edge", "color": "grey", "edgecolor": "white", "log": True}
            below[i].bar(left, diagram.weight.numpy(), widths, **style)
            scale.set_on(below[i], "x")
        (below or panels)[i].set_xlabel(_quantity(first))
        if i == 0 or not below:
            panels[i].set_ylabel(f"Share that is {'positive' if first.lone_scores else 'right'}")
    if below:
        below[0].set_ylabel("Rows" if sample_weight is None else "Weight")
    return panels[0].figure


def _named(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {"": given}


def _quantity(batch: Batch) -> str:
    return "Probability of a positive" if batch.lone_scores else "Confidence"


def _title(name: str, rows: Scored, bins: int) -> str:
    nll = rows.weighted()["nll"].sum() / rows.claims.weight.sum()
    return f"{name}: ECE {ece_of(rows.claims, bins):.2%}, NLL {nll:.4f}".removeprefix(": ")


def _panels(ax: Any, count: int) -> tuple[list[Any], list[Any]]:
    """An `Axes` for each output, and in a new figure, one under each."""
    if ax is None:
        grid = new_figure(4 * count + 0.3, 5).subplots(
            2, count, sharex=True, sharey="row", height_ratios=[4, 1], squeeze=False
        )
        return list(grid[0]), list(grid[1])
    panels = list(np.ravel(ax))
    if len(panels) not in (1, count):
        raise ValueError(f"ax must be one Axes or {count}, and it holds {len(panels)}.")
    return panels * (count // len(panels)), []


def _draw_diagram(ax: Any, diagram: Diagram, scale: _Scale, colour: str, label: str) -> None:
    low, high = intervals.wilson(diagram.happened, diagram.size)
    x, y = scale.clip(diagram.claimed), scale.clip(diagram.happened)
    areas = _LARGEST_MARKER * (diagram.weight / diagram.weight.max()).sqrt()
    areas.clamp_(min=_SMALLEST_MARKER)
    ax.vlines(x, scale.clip(low), scale.clip(high), color=colour, alpha=0.45, linewidth=1.5)
    # A share past the end of the axis, such as 0 in log-odds, is a hollow point on its edge.
    faces = np.where(y == diagram.happened.numpy(), colour, "white")
    ax.scatter(x, y, areas.numpy(), faces, edgecolors=colour, label=label, zorder=3, clip_on=False)


@reads_rows(groups=NO_INTERVAL, multilabel=ONE_LABEL_AT_A_TIME)
def risk_coverage(
    outputs: Any,
    labels: Any,
    *,
    ax: Any = None,
    sample_weight: Any = None,
    probabilities: Probabilities = None,
    **description: Any,
) -> "Figure":
    """The error rate of the answers against the share of rows answered, as the threshold falls.

    Args:
        outputs: Scores, or several sets in a dict by name.
        ax: The `Axes` to draw on.

    The other keywords are those of `metrics.compare`.
    """
    batches = scoring.read_outputs(
        _named(outputs), probabilities, labels, sample_weight, **description
    )
    ax = new_figure(5, 4).subplots() if ax is None else ax
    for name, batch in batches.items():
        _, answered, wrong = answers(scoring.score_all(batch))
        shown = np.linspace(0, len(answered) - 1, min(len(answered), _MOST_POINTS), dtype=int)
        points = torch.stack([answered / answered[-1], wrong / answered]).numpy()[:, shown]
        ax.plot(*points, label=name, marker="." if len(shown) == 1 else "")
    ax.set(xlabel="Share answered", ylabel="Error rate of the answers", xlim=(0, 1), ylim=(0, None))
    if isinstance(outputs, Mapping):
        ax.legend(loc="upper left")
    return ax.figure


@reads_rows(**SAID_BY_THE_CALIBRATOR)
def confidence(
    calibrators: Any, logits: Any, *, ax: Any = None, probabilities: bool | None = None
) -> "Figure":
    """What a calibrator does to the confidence of these rows, which need no labels.

    It draws the rows, their median, and a band around nine in ten of them. For one score a row and
    multi-label rows, it draws the probability of a positive, on log-odds axes.

    Args:
        calibrators: A result of `fit`, or several in a dict by name.
        logits: Scores as the calibrators take them.
        ax: The `Axes` to draw on.
        probabilities: False for logits that look like probabilities.
    """
    pairs = {}
    for name, calibrator in _named(calibrators).items():
        batches = read_and_serve(calibrator, logits, probabilities)
        pairs[name] = [scoring.score_all(batch).claims.probability.flatten() for batch in batches]
    scale = _Scale.over(
        torch.cat([t for pair in pairs.values() for t in pair]), batches[0].lone_scores
    )
    ax = new_figure(4.6, 4.3).subplots() if ax is None else ax
    scale.set_on(ax)
    for i, (name, (before, after)) in enumerate(pairs.items()):
        places = torch.searchsorted(scale.edges(_BAND_STEPS)[1:-1], before)
        steps = [places == place for place in places.unique()]
        x = scale.clip(torch.stack([before[rows].median() for rows in steps]))
        bands = [np.quantile(scale.clip(after[rows]), _BAND) for rows in steps]
        low, median, high = np.transpose(bands)
        shown = slice(None, None, math.ceil(len(before) / _MOST_POINTS))
        points = scale.clip(before[shown]), scale.clip(after[shown])
        ax.scatter(*points, 2, f"C{i}", alpha=0.2, linewidths=0, rasterized=True)
        # With NumPy 1.24.0, matplotlib fails unless it is told where to fill.
        ax.fill_between(x, low, high, low <= high, color=f"C{i}", alpha=0.2, linewidth=0)
        ax.plot(x, median, color=f"C{i}", label=name)
    quantity = _quantity(batches[0])
    ax.set(xlabel=f"{quantity} before", ylabel=f"{quantity} after")
    if isinstance(calibrators, Mapping):
        ax.legend(loc="upper left")
    return ax.figure


def diagonal(module: torch.nn.Module, *, ax: Any = None) -> "Figure":
    """The curve of a `Diagonal`, or of a calibrator that holds one, and its slope.

    Args:
        ax: One `Axes` for the curve alone, or two for both.
    """
    found = [m for m in module.modules() if isinstance(m, Diagonal | FrozenDiagonal)]
    if not found:
        raise ValueError(
            'There is no DIAG curve in this module. Fit with method="diag", or draw any '
            "calibrator with plots.confidence."
        )
    frozen = found[0]
    if isinstance(frozen, Diagonal):
        frozen = frozen.freeze()
    values, slopes = frozen.table[1:].detach().cpu().double().numpy().T
    knots = np.linspace(*frozen.bounds, len(values))
    left, *rest = np.ravel(new_figure(8, 3.5).subplots(1, 2) if ax is None else ax)
    left.plot(knots, values, label="DIAG")
    left.plot(knots, knots * slopes[-1], ":", color="grey", label="Base slope")
    left.set(xlabel="Logit", ylabel="Calibrated logit")
    left.legend()
    if rest:
        right = rest[0]
        right.plot(knots[:-1], slopes[:-1])
        right.axhline(slopes[-1], linestyle=":", color="grey")
        right.set(xlabel="Logit", ylabel="Slope", ylim=(0, None))
    return left.figure
