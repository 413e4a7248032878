import math

import calibration as oracle
import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve

from order_calib import metrics
from tests.samples import miscalibrated, real_logits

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


@pytest.mark.parametrize("metric", ORACLES)
def test_probabilities_are_not_taken_for_logits(metric):
    for scores, labels in [(P, Y), (P[:, 0], Y == 0), (P.round(2), Y)]:
        with pytest.raises(ValueError, match="pass probabilities=True"):
            metric(scores, labels)
    assert metric(P, Y, probabilities=False) == pytest.approx(metric(P - 3, Y))


def test_a_stream_is_judged_on_all_its_rows():
    total = metrics.Accumulator()
    for row in range(30):
        total.update(P[row : row + 1, 0], Y[row : row + 1] == 0)
    with pytest.raises(ValueError, match="pass probabilities=True"):
        metrics.Accumulator().merge(total).ece()
    scores, labels = [*P[:30, 0], -2.0], [*(Y[:30] == 0), False]
    assert total.update([-2.0], [0]).nll() == pytest.approx(metrics.nll(scores, labels))


def test_one_score_is_judged_by_the_positive_class():
    labels = torch.arange(10_000) < 100
    assert metrics.ece(torch.full((10_000,), 0.16), labels, probabilities=True) == pytest.approx(
        0.15
    )

    p, y = P[:, 0], Y == 0
    happened, claimed = calibration_curve(y, p, n_bins=15)
    sizes = np.bincount(np.ceil(p * 15).astype(int) - 1)
    expected = np.average(abs(happened - claimed), weights=sizes[sizes > 0])
    assert metrics.ece(p, y, probabilities=True) == pytest.approx(expected)
    assert metrics.ece(torch.tensor(p).logit(), y) == pytest.approx(expected)
    assert metrics.brier(p, y, probabilities=True) == pytest.approx(
        2 * sklearn.brier_score_loss(y, p)
    )
    assert metrics.debiased_ece(p, y, probabilities=True) == pytest.approx(
        oracle.get_calibration_error(p, y.astype(int))
    )


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("metric", ORACLES)
def test_each_known_cell_of_a_multilabel_row_counts_as_one_score(metric, probabilities):
    labels = (torch.rand(X.shape) < (X / 2).sigmoid()).long()
    labels[::7, 1] = labels[:, 4] = -100
    scores = X.double().sigmoid() if probabilities else X
    found = metric(scores, labels, multilabel=True, probabilities=probabilities)
    each = [(scores[:, i], labels[:, i]) for i in range(4)]
    if metric is metrics.classwise_ece:
        expected = np.mean([metrics.ece(*cells, probabilities=probabilities) for cells in each])
    elif metric is metrics.marginal_error:
        errors = [metrics.debiased_ece(*cells, probabilities=probabilities) for cells in each]
        expected = np.mean(np.square(errors)) ** 0.5
    else:
        expected = metric(scores.flatten(), labels.flatten(), probabilities=probabilities)
    assert found == pytest.approx(expected)


def test_one_score_and_whole_rows_do_not_mix():
    with pytest.raises(ValueError, match="same kind of rows"):
        metrics.Accumulator().update(X, LABELS).update(X[:, 0], LABELS == 0)
