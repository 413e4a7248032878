import json
import math

import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks import evaluation
from order_calib import metrics
from order_calib.data.independence.student import student_95
from tests.samples import miscalibrated

X, LABELS = miscalibrated(1500, 5)
OUTPUTS = {"raw": X, "cooled": X / 3, "biased": X + torch.arange(5)}
METRICS = ("accuracy", "nll", "brier", "ece", "classwise_ece")


def width(estimate):
    return estimate.high - estimate.low


@pytest.mark.parametrize("multilabel", [False, True])
def test_values_and_differences_are_those_of_the_functions(multilabel):
    labels = (torch.rand(X.shape) < X.sigmoid()).long() if multilabel else LABELS.clone()
    labels.view(-1)[::9] = -100
    options = {"sample_weight": torch.rand(len(X)), "multilabel": multilabel, "bins": 9}
    result = metrics.compare(OUTPUTS, labels, **options)
    for metric in METRICS:
        values = {
            name: getattr(metrics, metric)(x, labels, **options) for name, x in OUTPUTS.items()
        }
        for name, value in values.items():
            found, low, high = result.metrics[name][metric]
            assert low < found == pytest.approx(value) and found < high
        gain = values["biased"] - values["raw"]
        assert result.differences["biased"][metric].value == pytest.approx(gain)


def test_changed_predictions_are_counted():
    changed = int((OUTPUTS["biased"].argmax(1) != X.argmax(1)).sum())
    assert metrics.compare(OUTPUTS, LABELS).changed == {"cooled": 0, "biased": changed}


def test_differences_are_paired():
    result = metrics.compare({"a": X, "b": X * 1.01, "same": X}, LABELS)
    for metric in ("nll", "brier"):
        assert width(result.differences["b"][metric]) < width(result.metrics["b"][metric]) / 10
    assert set(result.differences["same"].values()) == {(0, 0, 0)}


@pytest.mark.parametrize(
    ("draw", "examples"), [(evaluation.independent, 100), (evaluation.groups, 40)]
)
def test_intervals_hold_the_truth(draw, examples, monkeypatch):
    monkeypatch.setattr(evaluation, "EXAMPLES_FOR_THE_TRUTH", 20_000)
    torch.manual_seed(0)
    shares = evaluation.shares_held(draw, examples, 200)
    # Three standard errors of 200 samples. The benchmark draws enough to be exact.
    assert all(0.9 <= shares[name] <= 0.995 for name in shares if name.startswith(("nll", "brier")))


@pytest.mark.parametrize("form", ["copies", "axis", "groups"])
def test_repeating_rows_narrows_nothing(form):
    x, labels = X[:300], LABELS[:300]
    once = metrics.compare({"raw": x}, labels)
    x, labels = x[:, None].expand(-1, 6, -1), labels[:, None].expand(-1, 6)
    if form != "axis":
        x, labels = x.flatten(0, 1), labels.flatten()
    groups = [f"image {i // 6}" for i in range(1800)] if form == "groups" else None
    repeated = metrics.compare({"raw": x}, labels, groups=groups)
    assert (repeated.rows, repeated.examples) == (
        1800,
        pytest.approx(300, rel=0.01 * (form == "copies")),
    )
    for metric, estimate in once.metrics["raw"].items():
        assert width(repeated.metrics["raw"][metric]) == pytest.approx(width(estimate), rel=0.1)


@pytest.mark.parametrize("rows", [20, 1500])
def test_the_ece_of_chance_is_that_of_labels_drawn_from_the_scores(rows):
    x = X[:rows] / 3
    draws = torch.multinomial(x.softmax(1), 300, replacement=True)
    eces = torch.tensor([metrics.ece(x, labels) for labels in draws.T])
    expected = metrics.compare({"x": x}, LABELS[:rows]).metrics["x"]["ece_if_calibrated"]
    assert expected.value == pytest.approx(float(eces.mean()), rel=0.06)
    assert width(expected) == pytest.approx(3.92 * float(eces.std()), rel=0.15)


def test_auroc_counts_ties_as_half_and_has_delongs_error():
    scores, labels, weights = X[:, 0].round(), LABELS == 0, torch.rand(len(X))
    weighted = metrics.compare({"z": scores}, labels, sample_weight=weights).metrics["z"]["auroc"]
    assert weighted.value == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    wins = ((scores[labels, None] - scores[~labels]).sign() + 1) / 2
    error = (wins.mean(1).var() / wins.shape[0] + wins.mean(0).var() / wins.shape[1]).sqrt()
    found = metrics.compare({"z": scores}, labels).metrics["z"]["auroc"]
    assert width(found) == pytest.approx(3.92 * float(error), rel=0.1)
    assert "auroc" not in metrics.compare({"x": X}, LABELS).metrics["x"]


def test_few_examples_get_students_interval_and_one_gets_none():
    losses = torch.nn.functional.cross_entropy(X[:1000], LABELS[:1000], reduction="none")
    expected = stats.ttest_1samp(losses.view(4, -1).mean(1), 0).confidence_interval()
    found = metrics.compare({"x": X[:1000]}, LABELS[:1000], groups=torch.arange(1000) // 250)
    assert found.metrics["x"]["nll"][1:] == pytest.approx(tuple(expected), rel=1e-4)
    alone = metrics.compare({"x": X}, LABELS, groups=torch.zeros(len(X)))
    assert math.isnan(alone.metrics["x"]["nll"].low) and "no interval" in str(alone)
    for degrees in range(1, 40):
        assert student_95(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=2e-3)


def test_no_mistake_in_few_rows_still_leaves_doubt():
    found = metrics.compare({"x": X[:20]}, X[:20].argmax(1)).metrics["x"]["accuracy"]
    assert found == pytest.approx((1, 0.839, 1), abs=1e-3)


def test_each_output_says_what_it_holds():
    both = {"logits": X, "probs": X.double().softmax(1)}
    with pytest.raises(ValueError, match=r"^probs: .*probabilities=\{'probs'"):
        metrics.compare(both, LABELS)
    result = metrics.compare(both, LABELS, probabilities={"probs": True})
    assert result.differences["probs"]["nll"].value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (X, {}, "must name"),
        ({}, {}, "empty"),
        ({"a": X, "b": X[1:]}, {}, "b: labels needs one entry"),
        ({"a": X, "b": X[:, 0]}, {}, "as many scores"),
        ({"a": X}, {"probabilities": {"b": True}}, "names"),
        ({"a": X}, {"sample_weight": torch.zeros(len(X))}, "no rows"),
    ],
)
def test_mistakes(outputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrics.compare(outputs, LABELS, **options)


def test_it_prints_and_converts_and_leaves_the_random_state():
    state = torch.get_rng_state()
    result = metrics.compare({"raw": X, "<b>": X / 3}, LABELS)
    assert torch.equal(torch.get_rng_state(), state)
    assert result == metrics.compare({"raw": X, "<b>": X / 3}, LABELS)
    nll = result.metrics["<b>"]["nll"]
    assert "{:.3f} [{:.3f}, {:.3f}]".format(*nll) in str(result)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert json.loads(json.dumps(result.to_dict()))["metrics"]["<b>"]["nll"] == nll._asdict()


def test_huge_values_leave_the_table_narrow():
    printed = str(metrics.compare({"raw": X * 1e7, "cooled": X / 3, "more": X / 4}, LABELS))
    assert max(map(len, printed.splitlines())) <= 110 and "e7" in printed


def test_an_infinite_nll_has_no_interval():
    sure = torch.eye(5)[X.argmax(1)]
    result = metrics.compare({"x": X, "sure": sure}, LABELS, probabilities={"sure": True})
    assert result.metrics["sure"]["nll"].value == math.inf and "+inf\n" in str(result)


def accuracy_width(x, labels):
    return width(metrics.compare({"x": x}, labels).metrics["x"]["accuracy"])


@pytest.mark.parametrize("shards", [1, 3, 8])
def test_sorting_independent_rows_widens_nothing(shards):
    x = X + 2 * torch.arange(X.shape[1])  # so some labels are far more often wrong than others
    order = torch.cat([r[LABELS[r].argsort()] for r in torch.arange(len(X)).chunk(shards)])
    assert accuracy_width(x[order], LABELS[order]) < 1.15 * accuracy_width(x, LABELS)


def test_runs_of_near_copies_keep_their_wide_intervals():
    x, labels = X[:400].repeat_interleave(20, 0), LABELS[:400].repeat_interleave(20)
    found = accuracy_width(x + 0.1 * torch.randn_like(x), labels)
    assert 0.7 < found / accuracy_width(X[:400], LABELS[:400]) < 1.3


def test_intervals_stay_inside_what_the_metric_can_be():
    x = X[:50].clone()
    x[0, LABELS[0]] = -50_000
    result = metrics.compare({"good": X[:50], "wild": x}, LABELS[:50])
    for metric in ("nll", "brier", "ece", "accuracy"):
        assert result.metrics["wild"][metric].low >= 0
    assert result.differences["wild"]["nll"].low >= -result.metrics["good"]["nll"].high


def test_each_segment_is_compared_as_if_it_were_alone():
    by = [("north", "south", "east")[row % 3] for row in range(len(X))]
    result = metrics.compare(OUTPUTS, LABELS, by=by)
    assert result.metrics == metrics.compare(OUTPUTS, LABELS).metrics
    alone = metrics.compare({name: x[1::3] for name, x in OUTPUTS.items()}, LABELS[1::3])
    assert sorted(result.segments) == ["east", "north", "south"]
    assert result.segments["south"] == alone and "south" in str(result)
    assert result.to_dict()["segments"]["south"]["rows"] == len(X[1::3])
    with pytest.raises(ValueError, match="by needs one entry for each row"):
        metrics.compare(OUTPUTS, LABELS, by=by[1:])
