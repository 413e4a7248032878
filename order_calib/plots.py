"""Pictures of calibration. They need matplotlib, which the extra `plot` installs.

Each returns a figure: a new one, which needs no screen, or that of the `ax` that it was given.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib.data.independence.examples import examples_of
from order_calib.data.labelled import Batch
from order_calib.metrics import intervals, scoring
from order_calib.metrics.bins import Bins, Curve, add_up, equal_width
from order_calib.metrics.scoring import Claims, Probabilities
from order_calib.nn.diagonal import Diagonal, FrozenDiagonal
from order_calib.thresholds import answers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Log-odds axes leave out this share of rows at each end, and never come closer to 0 or 1.
_OUTERMOST, _NEAREST = 0.001, 1e-6
# The area of the fullest bin's marker, and of the emptiest, in square points.
_LARGEST_MARKER, _SMALLEST_MARKER = 110, 5
_MOST_TICKS = {"x": 7, "y": 13}
_BAND, _BAND_STEPS, _MOST_POINTS = (0.05, 0.5, 0.95), 30, 3000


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
        nearest = max(_NEAREST, min(0.01, 1 / len(probabilities)))
        odds = probabilities.new_tensor(ends).logit(nearest)
        return cls(float((odds.min() - 0.5).sigmoid()), float((odds.max() + 0.5).sigmoid()), True)

    def edges(self, bins: int) -> Tensor:
        """With the outer ones."""
        steps = torch.arange(bins + 1, dtype=torch.float64, device="cpu") / bins
        if not self.log_odds:
            return steps
        low, high = steps.new_tensor([self.low, self.high]).logit()
        return low.lerp(high, steps).sigmoid()

    def clip(self, values: Tensor) -> np.ndarray:
        return values.clamp(self.low, self.high).numpy()

    def ticks(self, most: int) -> list[float]:
        """Powers of ten from each end, and a half between them."""
        decades = (math.log10(p / (1 - p)) for p in (self.low, self.high))
        first, last = (round(decade) for decade in decades)
        step = math.ceil((last - first + 1) / most)
        places = (k for k in range(first, last + 1) if k % step == 0)
        ticks = [0.5 if k == 0 else 10.0**k if k < 0 else 1 - 10.0**-k for k in places]
        ticks = [tick for tick in ticks if self.low <= tick <= self.high]
        return ticks if len(ticks) > 1 else [self.low, *ticks, self.high]

    def set_on(self, ax: Any, axes: str = "xy") -> None:
        for axis in axes:
            if self.log_odds:
                ticks = self.ticks(_MOST_TICKS[axis])
                labels = [np.format_float_positional(100 * t, 4, trim="-") + "%" for t in ticks]
                getattr(ax, f"set_{axis}scale")("logit")
                getattr(ax, f"set_{axis}ticks")(ticks, labels)
                getattr(ax, f"set_{axis}ticks")([], minor=True)
            getattr(ax, f"set_{axis}lim")(self.low, self.high)
        if axes == "xy":
            ax.plot([self.low, self.high], [self.low, self.high], ":", color="grey", zorder=1)


def reliability(
    *outputs: Any,
    labels: Any = None,
    ax: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    probabilities: Probabilities = None,
    multilabel: bool = False,
    dim: int = -1,
    ignore_index: int | None = -100,
    bins: int = 15,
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
    reading: dict[str, Any] = {"dim": dim, "ignore_index": ignore_index, "multilabel": multilabel}
    if len(outputs) == 1:
        named = outputs[0] if isinstance(outputs[0], Mapping) else {"": outputs[0]}
    elif len(outputs) == 2:
        named = dict(zip(("Before", "After"), outputs, strict=True))
        if probabilities is True:  # a calibrator of probabilities returns logits
            after = Batch(outputs[1], labels, sample_weight, probabilities=False, **reading)
            alike = all(after.could_be_probabilities(c.scores).all() for c in after.chunks())
            probabilities = {"Before": True, "After": alike}
    else:
        raise TypeError(
            "reliability takes (scores, labels), (before, after, labels) or ({name: scores}, "
            f"labels), and it was given {len(outputs)} sets of scores."
        )
    batches = scoring.named_batches(named, probabilities, labels, sample_weight, groups, **reading)
    claims, titles = {}, {}
    for name, (batch, said) in batches.items():
        with scoring.naming(name, len(batches)):
            claims[name], summary = _claims(batch, said, bins)
        titles[name] = f"{name}: {summary}" if name != "" else summary

    (first, _), *_ = batches.values()
    positive, examples = scoring.by_positive_class(first), examples_of(first)
    known = scoring.joined(list(claims.values()))
    rate = float((known.weight * known.happened).sum() / known.weight.sum())
    scale = _Scale.over(known.probability[known.weight > 0], positive, rate)
    edges, (panels, below) = scale.edges(bins), _panels(ax, len(claims))
    for i, (name, panel) in enumerate(zip(claims, panels, strict=True)):
        curve, shared = Curve.of(claims[name], examples, edges[1:-1]), panels.count(panel) > 1
        if panels.index(panel) == i:
            scale.set_on(panel)
        _draw_curve(panel, curve, scale, f"C{i}", titles[name])
        if shared:
            panel.legend(loc="upper left", fontsize="small")
        else:
            panel.set_title(titles[name], fontsize="medium")
        if below:
            left, right = edges[curve.place].numpy(), edges[curve.place + 1].numpy()
            style = {"align": "edge", "color": "grey", "edgecolor": "white", "log": True}
            below[i].bar(left, curve.weight.numpy(), right - left, **style)
            scale.set_on(below[i], "x")
        (below or panels)[i].set_xlabel("Probability of a positive" if positive else "Confidence")
        if i == 0 or not below:
            panel.set_ylabel("Share that is positive" if positive else "Share that is right")
    if below:
        below[0].set_ylabel("Weight" if sample_weight is not None else "Rows")
    return panels[0].figure


def _claims(batch: Batch, said: bool | None, bins: int) -> tuple[Claims, str]:
    parts, loss = [], 0.0
    for _, rows in scoring.score_all(batch, said):
        parts.append(rows.claims)
        loss += float((rows.nll * rows.claims.weight).sum())
    claims = scoring.joined(parts)
    ece = float(Bins(*add_up(claims.pooled(), equal_width(bins))).errors())
    return claims, f"ECE {ece:.2%}, NLL {loss / float(claims.weight.sum()):.4f}"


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


def _draw_curve(ax: Any, curve: Curve, scale: _Scale, colour: str, label: str) -> None:
    low, high = intervals.wilson(curve.happened, curve.size)
    x, y = scale.clip(curve.claimed), scale.clip(curve.happened)
    areas = (_LARGEST_MARKER * (curve.weight / curve.weight.max()).sqrt()).clamp(
        min=_SMALLEST_MARKER
    )
    ax.vlines(x, scale.clip(low), scale.clip(high), color=colour, alpha=0.45, linewidth=1.5)
    # A share past the end of the axis, such as 0 in log-odds, is a hollow point on its edge.
    faces = np.where(y == curve.happened.numpy(), colour, "white")
    ax.scatter(x, y, areas.numpy(), faces, edgecolors=colour, label=label, zorder=3, clip_on=False)


def risk_coverage(
    outputs: Any,
    labels: Any,
    *,
    ax: Any = None,
    probabilities: Probabilities = None,
    dim: int = -1,
    ignore_index: int | None = -100,
) -> "Figure":
    """The error rate of the answers against the share of rows answered, as the threshold falls.

    Args:
        outputs: Scores, or several sets in a dict by name.
        ax: The `Axes` to draw on.

    The other keywords are those of `metrics.compare`.
    """
    named = outputs if isinstance(outputs, Mapping) else {"": outputs}
    batches = scoring.named_batches(
        named, probabilities, labels, dim=dim, ignore_index=ignore_index
    )
    ax = new_figure(5, 4).subplots() if ax is None else ax
    for name, (batch, said) in batches.items():
        with scoring.naming(name, len(batches)):
            _, answered, wrong = answers(batch, said)
        shown = np.linspace(0, len(answered) - 1, min(len(answered), _MOST_POINTS)).astype(int)
        shares, errors = (answered / answered[-1]).numpy(), (wrong / answered).numpy()
        ax.plot(shares[shown], errors[shown], label=name, marker="." if len(shown) == 1 else "")
    ax.set(xlabel="Share answered", ylabel="Error rate of the answers", xlim=(0, 1), ylim=(0, None))
    if isinstance(outputs, Mapping):
        ax.legend(loc="upper left")
    return ax.figure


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
    named = calibrators if isinstance(calibrators, Mapping) else {"Calibrated": calibrators}
    pairs, positive = {}, False
    for name, calibrator in named.items():
        positive = calibrator.binary or calibrator.multilabel
        if probabilities and not calibrator.probabilities:
            raise ValueError(f"{name} was fitted on logits, so it cannot take probabilities.")
        before = _confidences(calibrator, logits, calibrator.probabilities or probabilities)
        with torch.no_grad():
            pairs[name] = before, _confidences(calibrator, calibrator(logits), False)
    scale = _Scale.over(torch.cat([t for pair in pairs.values() for t in pair]), positive)
    ax = new_figure(4.6, 4.3).subplots() if ax is None else ax
    scale.set_on(ax)
    for i, (name, (before, after)) in enumerate(pairs.items()):
        places = torch.searchsorted(scale.edges(_BAND_STEPS)[1:-1], before)
        steps = [places == place for place in places.unique()]
        x = scale.clip(torch.stack([before[rows].median() for rows in steps]))
        bands = np.stack([np.quantile(scale.clip(after[rows]), _BAND) for rows in steps], 1)
        shown = slice(None, None, math.ceil(len(before) / _MOST_POINTS))
        points = scale.clip(before[shown]), scale.clip(after[shown])
        ax.scatter(*points, 2, f"C{i}", alpha=0.2, linewidths=0, rasterized=True)
        ax.fill_between(x, bands[0], bands[2], color=f"C{i}", alpha=0.2, linewidth=0)
        ax.plot(x, bands[1], color=f"C{i}", label=name)
    quantity = "Probability of a positive" if positive else "Confidence"
    ax.set(xlabel=f"{quantity} before", ylabel=f"{quantity} after")
    if isinstance(calibrators, Mapping):
        ax.legend(loc="upper left")
    return ax.figure


def _confidences(calibrator: Any, scores: Any, probabilities: bool | None) -> Tensor:
    batch = scoring.unlabelled(scores, calibrator.dim, calibrator.multilabel, probabilities)
    parts = [rows.claims.probability for _, rows in scoring.score_all(batch, probabilities)]
    return torch.cat(parts).flatten()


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
    frozen = found[0].freeze() if isinstance(found[0], Diagonal) else found[0]
    values, slopes = frozen.table[1:].detach().cpu().double().numpy().T
    knots = np.linspace(*frozen.bounds, len(values))
    left, *rest = np.ravel(new_figure(8, 3.5).subplots(1, 2) if ax is None else ax)
    left.plot(knots, values, label="DIAG")
    left.plot(knots, knots * slopes[-1], ":", color="grey", label="Base slope")
    left.set(xlabel="Logit", ylabel="Calibrated logit")
    left.legend()
    for right in rest[:1]:
        right.plot(knots[:-1], slopes[:-1])
        right.axhline(slopes[-1], linestyle=":", color="grey")
        right.set(xlabel="Logit", ylabel="Slope", ylim=(0, None))
    return left.figure
