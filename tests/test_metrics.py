import math

import calibration as oracle
import pytest
import torch
from sklearn import metrics as sklearn

import order_calib as oc
from order_calib import metrics
from tests.samples import fitted, miscalibrated, real_logits

X, LABELS = miscalibrated(1003, 5)
X = X / 4
P, Y = X.double().softmax(1).numpy(), LABELS.numpy()
ORACLES = {
    metrics.nll: lambda: sklearn.log_loss(Y, P),
    metrics.brier: lambda: sklearn.brier_score_loss(Y, P),
    metrics.accuracy: lambda: sklearn.accuracy_score(Y, P.argmax(1)),
    metrics.ece: lambda: oracle.get_ece(P, Y),
    metrics.classwise_ece: lambda: oracle.get_ece(P, Y, mode="marginal"),
    metrics.adaptive_ece: lambda: oracle.get_ece_em(P, Y),
    metrics.debiased_ece: lambda: oracle.get_calibration_error(P, Y, mode="top-label"),
    metrics.marginal_error: lambda: oracle.get_calibration_error(P, Y, mode="marginal"),
}


@pytest.mark.parametrize("metric", ORACLES)
def test_against_other_libraries(metric):
    expected = ORACLES[metric]()
    assert expected > 0
    assert metric(X, LABELS) == pytest.approx(expected, rel=1e-9)
    assert metric(P, Y, probabilities=True) == pytest.approx(expected, rel=1e-9)
    padded = (
        torch.cat([X, X[:5] * math.nan]).T[None],
        torch.cat([LABELS, torch.full((5,), 9)])[None],
    )
    assert metric(*padded, dim=1, ignore_index=9) == pytest.approx(expected, rel=1e-9)
    with pytest.raises(ValueError, match="no rows"):
        metric(X[:0], LABELS[:0])


def test_bins_are_closed_above_with_zero_in_the_first():
    assert metrics.ece([[0.95, 0.05, 0], [1, 0, 0]], [0, 1], probabilities=True) == pytest.approx(
        0.475
    )
    assert metrics.ece(
        [[0.5, 0.5], [0.6, 0.4]], [0, 1], probabilities=True, bins=2
    ) == pytest.approx(0.55)
    assert metrics.classwise_ece([[1.0, 0]], [1], probabilities=True) == 1


def test_nll_is_unclipped():
    assert metrics.nll([[0.0, -1000]], [1]) == 1000
    assert metrics.nll([[1.0, 0]], [1], probabilities=True) == math.inf


def test_one_logit_a_row():
    assert metrics.nll([0.0, math.log(3)], [0, 1]) == pytest.approx(-math.log(0.5 * 0.75) / 2)


def test_batches_merges_and_weights_agree():
    counts = torch.randint(0, 3, (1003,))
    whole = metrics.Accumulator(classwise=True).update(
        X.repeat_interleave(counts, 0), LABELS.repeat_interleave(counts)
    )
    merged = metrics.Accumulator(classwise=True)
    for batch in zip(X.split(400), LABELS.split(400), counts.split(400), strict=True):
        merged.merge(metrics.Accumulator(classwise=True).update(*batch))
    for name in ("nll", "brier", "ece", "classwise_ece", "accuracy"):
        assert getattr(merged, name)() == pytest.approx(getattr(whole, name)(), rel=1e-12)
    with pytest.raises(ValueError, match="same bins"):
        merged.merge(metrics.Accumulator(bins=3))


def test_the_papers_raw_figures():
    data = real_logits("cifar10_densenet40")
    x, labels = data["test_logits"], data["test_labels"]
    assert metrics.brier(x, labels) / 10 == pytest.approx(0.01274, abs=5e-6)
    assert metrics.classwise_ece(x, labels, bins=14) * 10 == pytest.approx(0.11430, abs=5e-6)
    assert metrics.ece(x, labels) == pytest.approx(0.0550, abs=5e-5)


def test_plots_show_the_bins_and_the_curve():
    upper, _, lower, _ = oc.plots.reliability(X, X / 2, LABELS).axes
    assert f"{metrics.ece(X, LABELS):.2%}" in upper.get_title()
    assert sum(bar.get_height() for bar in lower.patches) == len(X)
    knots, values = map(
        torch.as_tensor, oc.plots.diagonal(fitted("diag")).axes[0].lines[0].get_data()
    )
    torch.testing.assert_close(
        fitted("diag").map(knots[:, None])[:, 0], values.float(), atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="no DIAG"):
        oc.plots.diagonal(fitted("vector"))
