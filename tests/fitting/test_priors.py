"""Rows that tell little, or tell of only some classes."""

import json

import pytest
import torch
from sklearn.calibration import _SigmoidCalibration

import order_calib as oc
from benchmarks import publish, regimes
from tests.samples import miscalibrated


def accurate(rows, width=10):
    x = 1.5 * torch.randn(rows, width) + 4 * torch.eye(width)[torch.randint(width, (rows,))]
    return 2 * x, x.softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize(
    "options", [{}, {"keep_predictions": False}, {"method": "vector"}], ids=str
)
def test_absent_classes_are_not_suppressed(options):
    (x, labels), (new, answers) = accurate(4000), accurate(4000)
    calibrator = oc.fit(x[labels < 5], labels[labels < 5], **options)
    temperature = oc.metrics.nll(new / calibrator.report.temperature, answers)
    assert oc.metrics.nll(calibrator(new), answers) < 1.05 * temperature


@pytest.mark.parametrize("kept", [0, 0.2])
def test_the_report_names_both_causes_of_skewed_labels(kept):
    x, labels = accurate(6000)
    assert "proportions" not in str(oc.fit(x, labels).report)
    rows = (labels < 5) | (torch.rand(6000) < kept)
    (note,) = [n for n in oc.fit(x[rows], labels[rows]).report.notes if "proportions" in n]
    assert "classifier is biased" in note and "other proportions than those to be served" in note


def test_a_near_miss_among_few_rows_leaves_the_temperature_bounded():
    x = torch.tensor([[5.0, 0, -1]] * 29 + [[0.01, 0, -1]]) + 1e-3 * torch.randn(30, 3)
    p = oc.fit(x, [0] * 29 + [1]).predict_proba(x)
    assert 0.95 < p[0, 0] < 0.995


def detector(rows, share):
    labels = (torch.arange(rows) < share * rows).long()[torch.randperm(rows)]
    return 2 * (torch.randn(rows) + 3 * labels) - 1, labels


@pytest.mark.filterwarnings("ignore:Every row is right")
@pytest.mark.parametrize("read", [lambda z: z, lambda z: (100 * z.sigmoid()).round()])
@pytest.mark.parametrize(("rows", "share"), [(40, 0.5), (100, 0.5), (600, 0.005), (1000, 0.3)])
def test_one_score_is_level_with_platt(rows, share, read):
    ratios = []
    for _ in range(4):
        (z, labels), (new, answers) = detector(rows, share), detector(20000, share)
        platt = _SigmoidCalibration().fit(read(z).double().numpy(), labels.numpy())
        rival = oc.metrics.nll(
            platt.predict(read(new).double().numpy()), answers, probabilities=True
        )
        ratios.append(oc.metrics.nll(oc.fit(read(z), labels)(read(new)), answers) / rival)
    assert max(ratios) < 1.3 and sum(ratios) / 4 < 1.03


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_sample_keeps_rare_labels_and_their_count(multilabel):
    z, labels = detector(400_000, 41 / 400_000)
    if multilabel:
        z, labels = (
            torch.stack(pair, 1) for pair in zip(detector(400_000, 0.4), (z, labels), strict=True)
        )
    stream = zip(z.split(30_000), labels.split(30_000), strict=True)
    calibrator = oc.fit(stream, max_rows=30_000, multilabel=multilabel)
    assert calibrator.report.rows == 30_000
    torch.testing.assert_close(
        calibrator.predict_proba(z).sum(0), labels.sum(0).float(), rtol=0.35, atol=0
    )


def test_a_sample_of_many_classes_is_weighted_back():
    x, labels = miscalibrated(30000, 6)
    rows = (labels < 2) | (torch.rand(30000) < 0.01)
    whole, sampled = (oc.fit(x[rows], labels[rows], max_rows=n) for n in (None, 2000))
    shares = [c.proportions.counts / c.proportions.counts.sum() for c in (whole, sampled)]
    torch.testing.assert_close(*shares, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore:Every row is right")
def test_an_accurate_detector_is_not_made_timid():
    def draw(rows):
        labels = torch.randint(2, (rows,))
        return 6 * (torch.randn(rows) + 3 * (2 * labels - 1)), labels

    new, answers = draw(50_000)
    losses = [
        [oc.metrics.nll(oc.fit(*rows, method=m)(new), answers) for m in ("auto", "temperature")]
        for rows in [draw(300) for _ in range(12)]
    ]
    ours, temperature = torch.tensor(losses).mean(0)
    assert ours < 1.4 * temperature


def right_answer_first(x, labels):
    rows, moved = torch.arange(len(x)), x.clone()
    moved[rows, 0], moved[rows, labels] = x[rows, labels], x[rows, 0]
    return moved, torch.zeros_like(labels)


@pytest.mark.parametrize(
    ("options", "learns_as"),
    [
        ({}, {"method": "oi"}),
        ({"keep_predictions": False}, {"method": "oi"}),
        ({"method": "oi"}, {"method": "oi"}),
        ({"method": "diag"}, {"method": "diag"}),
        ({"method": "op"}, {"method": "temperature"}),
        ({"method": "vector"}, {"method": "temperature"}),
    ],
    ids=str,
)
def test_labels_of_one_class_hold_back_only_the_maps_that_see_places(options, learns_as):
    (x, labels), (new, _) = miscalibrated(1000, 6), miscalibrated(500, 6, 1)
    with pytest.warns(UserWarning, match="Every label is 0"):
        calibrator = oc.fit(*right_answer_first(x, labels), **options)
    expected = oc.fit(x, labels, **learns_as).predict_proba(new)
    torch.testing.assert_close(calibrator.predict_proba(new), expected, atol=1e-3, rtol=0)
    assert "proportions" not in str(calibrator.report)


def test_a_curve_sees_which_of_two_columns_leads():
    with pytest.warns(UserWarning, match="Every label is 0"):
        assert oc.fit(*right_answer_first(*miscalibrated(1000, 2))).report.method == "temperature"


def test_the_recorded_regimes_are_within_their_limits():
    results = json.loads((publish.ROOT / "benchmarks" / "results" / "cpu.json").read_text())
    recorded = {record["regime"]: record for record in results["regimes"]["records"]}
    assert recorded.keys() == regimes.REGIMES.keys()
    for name, (_, (mean, worst), _) in regimes.REGIMES.items():
        assert recorded[name]["mean"] <= mean and recorded[name]["worst"] <= worst, name
