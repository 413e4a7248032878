"""Scores at any level and scale, with masks, stand-ins and rounding."""

import math

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

import order_calib as oc
from tests.samples import assert_strict_order, fitted, hard_rows, miscalibrated, scores_for

X, LABELS = miscalibrated(2000, 6)
NEW, NEW_LABELS = miscalibrated(4000, 6, seed=1)


@pytest.mark.parametrize("name", ["auto", "head", "temperature", "freed", "two-columns"])
def test_the_level_of_a_row_does_not_matter(name):
    calibrator, x = fitted(name), scores_for(name, 200, 1)[0].double()
    for moved in (x + 5, x.log_softmax(1), x - 300 * torch.rand(200, 1)):
        torch.testing.assert_close(
            calibrator.predict_proba(moved), calibrator.predict_proba(x), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keep_predictions": False},
        {"method": "temperature"},
        {"method": "diag"},
        {"method": "vector"},
        {"method": "oi", "hidden": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1e7, 1e25])
def test_scores_far_under_the_usual_mask_level_fit(options, scale):
    usual, large = (oc.fit(X[:600] * s, LABELS[:600], **options) for s in (1, scale))
    assert oc.metrics.nll(large(NEW * scale), NEW_LABELS) == pytest.approx(
        oc.metrics.nll(usual(NEW), NEW_LABELS), rel=0.01
    )
    assert usual.mask_level == -65504 and large.mask_level < (NEW * scale).min()
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        row = torch.tensor([[1, 2, 3, 4, torch.finfo(dtype).min, -math.inf]], dtype=dtype)
        assert (large.predict_proba(row) == 0).tolist() == [[False] * 4 + [True] * 2]


@pytest.mark.parametrize("options", [{}, {"method": "oi", "hidden": 4}], ids=str)
def test_a_lower_mask_level_keeps_strict_order(options):
    x = hard_rows(6, torch.float32)[:10]
    assert_strict_order(x, oc.fit(X[:600] * 1e7, LABELS[:600], **options)(x))


@pytest.mark.parametrize(
    ("scale", "mask"), [(1, -65504), (1, -1e5), (1, -1e9), (1, -7.7e8), (2e3, -1e9), (1e7, -1e30)]
)
def test_masks_among_the_rows_stay_masks(scale, mask):
    hidden = (torch.rand(X.shape) < 0.3) & (torch.arange(6) != LABELS[:, None])
    x = (X * scale).masked_fill(hidden, mask)
    calibrator = oc.fit(x, LABELS)
    assert mask <= calibrator.mask_level < (X * scale).min()
    expected = oc.fit(x.masked_fill(hidden, -math.inf), LABELS).predict_proba(
        x.masked_fill(hidden, -math.inf)
    )
    torch.testing.assert_close(calibrator.predict_proba(x), expected)


@pytest.mark.parametrize(("classes", "most_nll"), [(10, 0.7), (2, 0.6)])
def test_naive_bayes(classes, most_nll):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    labels = labels * classes // 10
    train, calibrate, test = torch.randperm(len(labels)).chunk(3)
    x = torch.tensor(GaussianNB().fit(pixels[train], labels[train]).predict_log_proba(pixels))
    calibrator = oc.fit(x[calibrate], labels[calibrate])
    assert x.min() < -1e6
    assert oc.metrics.nll(calibrator(x[test]), labels[test]) < most_nll
    assert classes == 2 or oc.metrics.ece(calibrator(x[test]), labels[test]) < 0.07


@pytest.mark.parametrize("width", [2, 6])
def test_one_label_on_a_stand_in_is_named_and_does_no_harm(width):
    (x, labels), (new, new_labels) = miscalibrated(2000, width), miscalibrated(4000, width, 1)
    x = x.log_softmax(1)
    x[17, labels[17]] = -9999
    others = torch.arange(2000) != 17
    calibrator, without = oc.fit(x, labels), oc.fit(x[others], labels[others])
    assert oc.metrics.nll(calibrator(new), new_labels) == pytest.approx(
        oc.metrics.nll(without(new), new_labels), rel=0.01
    )
    assert "row 17," in calibrator.report.notes[0] and "Left out" not in str(without.report)
    # Such rows will be served too.
    assert oc.metrics.nll(calibrator(x[17:18]), labels[17:18]) < 60


def test_many_labels_on_a_stand_in_are_learned():
    def cut(x):
        return torch.where(x >= x.topk(3).values[:, 2:], x.log_softmax(1), -9999.0)

    calibrator = oc.fit(cut(X), LABELS)
    assert oc.metrics.nll(calibrator(cut(NEW)), NEW_LABELS) < 1.1 * oc.metrics.nll(
        fitted("auto")(NEW), NEW_LABELS
    )


def test_rounded_probabilities_fit():
    x = torch.randn(3000, 100) * 1.5
    labels, p = x.softmax(1).multinomial(1)[:, 0], (2 * x).softmax(1).round(decimals=2)
    assert (p.sum(1) - 1).abs().max() > 0.05
    calibrator = oc.fit(p[:2000], labels[:2000], probabilities=True)
    assert oc.metrics.nll(calibrator(p[2000:]), labels[2000:]) < 1.1 * oc.metrics.nll(
        x[2000:], labels[2000:]
    )
    with pytest.raises(ValueError, match="probabilities=True"):
        oc.fit(p, labels)


def test_logits_between_0_and_1_fit_when_they_are_called_logits():
    z = torch.rand(4000)
    labels = torch.rand(4000) < (8 * z - 5).sigmoid()
    calibrator = oc.fit(z, labels, probabilities=False)
    torch.testing.assert_close(
        calibrator.predict_proba(z), (8 * z - 5).sigmoid(), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("rows", [30, 600])
@pytest.mark.parametrize("width", [1, 2, 4])
def test_an_exact_zero_with_no_label_on_it_is_not_impossible(width, rows):
    truth = (3 * torch.randn(rows, max(width, 2))).softmax(1)
    p = truth.round(decimals=1)
    labels = p.multinomial(1)[:, 0]
    calibrator = oc.fit(p[:, -width:], labels, probabilities=True)
    at_zeros = calibrator.predict_proba(p[:, -width:])[p[:, -width:] == 0]
    assert 1e-6 < at_zeros.median() < 0.05
