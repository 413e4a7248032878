import numpy as np
import pytest
import torch
from scipy import stats

import order_calib as oc
from order_calib import metrics, plots
from tests.samples import fitted, miscalibrated

X, LABELS = miscalibrated(1000, 5)


def drawn(ax, curve=0):
    """Each bin's point, and the ends of its interval."""
    bars, points = ax.collections[2 * curve : 2 * curve + 2]
    return np.asarray(points.get_offsets()), np.array(bars.get_segments())[:, :, 1]


def test_points_are_the_bins_and_bars_are_their_intervals():
    upper, _, lower, _ = plots.reliability(X, X / 2, LABELS).axes
    assert f"Before: ECE {metrics.ece(X, LABELS):.2%}" in upper.get_title()
    (points, ends), sizes = drawn(upper), np.array([bar.get_height() for bar in lower.patches])
    assert sizes @ abs(points[:, 0] - points[:, 1]) / 1000 == pytest.approx(metrics.ece(X, LABELS))
    for size, (_, share), found in zip(sizes, points, ends, strict=True):
        expected = stats.binomtest(round(size * share), int(size)).proportion_ci(method="wilson")
        assert found == pytest.approx(tuple(expected), abs=1e-6)


def test_copies_do_not_shorten_the_bars():
    once = drawn(plots.reliability(X, LABELS).axes[0])[1]
    repeated = drawn(plots.reliability(X.repeat(5, 1), LABELS.repeat(5)).axes[0])[1]
    np.testing.assert_allclose(repeated, once, atol=1e-3)


def test_several_outputs_share_an_ax_or_take_one_each():
    figure, outputs = plots.new_figure(4, 4), {"a": X, "b": X / 2}
    together, *apart = figure.subplots(1, 3)
    assert plots.reliability(outputs, LABELS, ax=together) is figure
    plots.reliability(outputs, labels=LABELS, ax=apart)
    assert [text.get_text()[0] for text in together.get_legend().get_texts()] == ["a", "b"]
    np.testing.assert_array_equal(drawn(together, 1)[0], drawn(apart[1])[0])
    with pytest.raises(ValueError, match="one Axes or 2"):
        plots.reliability(outputs, LABELS, ax=figure.axes)


def test_probabilities_are_never_drawn_as_logits():
    before, after = X.softmax(1), (X / 2).softmax(1)
    with pytest.raises(ValueError, match=r"After: .*probabilities=True"):
        plots.reliability(X, after, LABELS)
    for scores in (after, X / 2):
        title = plots.reliability(before, scores, LABELS, probabilities=True).axes[1].get_title()
        assert f"{metrics.ece(X / 2, LABELS):.2%}" in title


def test_rare_positives_are_spread_over_the_plot():
    odds = 1.5 * torch.randn(50_000) - 5.7
    labels = torch.rand(50_000) < odds.sigmoid()
    ax = plots.reliability(odds + 2, labels).axes[0]
    points, ends = drawn(ax)
    assert ax.get_xscale() == "logit" and (points[:, 0] < 1 / 15).sum() >= 7
    assert (ends[:, 1] < points[:, 0]).sum() >= 7  # it shows that the claims are too high


@pytest.mark.parametrize("one_score", [False, True])
def test_confidence_shows_what_a_calibrator_does(one_score):
    x, labels = (X[:, 0] - X[:, 1], LABELS == 0) if one_score else (X, LABELS)
    calibrator = oc.fit(x, labels, method="temperature")
    ax = plots.confidence({"cooled": calibrator}, x).axes[0]
    pair = [x.sigmoid() if one_score else x.softmax(1), calibrator.predict_proba(x)]
    expected = torch.stack([p if one_score else p.amax(1) for p in pair], 1).clamp(*ax.get_xlim())
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="these are probabilities"):
        plots.confidence(calibrator, pair[0])


def test_diagonal_shows_the_curve():
    calibrator, ax = fitted("diag"), plots.new_figure(3, 3).subplots()
    plots.diagonal(calibrator, ax=ax)
    knots, values = map(torch.as_tensor, ax.lines[0].get_data())
    (curve,) = (m for m in calibrator.modules() if isinstance(m, oc.nn.FrozenDiagonal))
    torch.testing.assert_close(
        curve(knots[:, None].float())[:, 0], values.float(), atol=1e-4, rtol=0
    )
    assert len(plots.diagonal(calibrator).axes) == 2
    with pytest.raises(ValueError, match="no DIAG"):
        plots.diagonal(fitted("vector"))


def test_risk_coverage_draws_the_errors_of_the_most_confident_rows():
    ax = plots.risk_coverage({"raw": X, "cooled": X / 2}, LABELS).axes[0]
    assert [line.get_label() for line in ax.lines] == ["raw", "cooled"]
    shares, errors = ax.lines[0].get_data()
    order = X.double().softmax(1).amax(1).argsort(descending=True)
    wrong = (X.argmax(1) != LABELS)[order].double()
    for place in (len(shares) // 2, -1):
        assert errors[place] == pytest.approx(float(wrong[: round(shares[place] * 1000)].mean()))
