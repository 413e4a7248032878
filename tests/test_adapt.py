import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch

import order_calib as oc
from order_calib.runtime.backends import Backend
from tests.samples import FITS, assert_same_bits, fitted, real_logits, scores_for

SKEWED = torch.tensor([0.6, 0.25, 0.1, 0.04, 0.01])
NAMES = ["ant", "bee", "cat", "dog", "eel"]


def population(rows, shares):
    """Overconfident and biased scores, their labels, and the true logits."""
    labels = shares.multinomial(rows, replacement=True)
    evidence = 1.5 * (torch.randn(rows, len(shares)) + 1.5 * torch.eye(len(shares))[labels])
    return 2 * evidence + torch.linspace(0, 1, len(shares)), labels, evidence + shares.log()


def fit_on_even_rows(width=5, rows=5000, **options):
    return oc.fit(*population(rows, torch.ones(width))[:2], **options)


@pytest.mark.parametrize(
    "options", [{}, {"keep_predictions": False}, {"method": "temperature"}], ids=str
)
@pytest.mark.parametrize("shares", [SKEWED, SKEWED[::3] / SKEWED[::3].sum()], ids=len)
def test_given_or_estimated_proportions_reach_the_truth(shares, options):
    calibrator, (x, labels, truth) = (
        fit_on_even_rows(len(shares), 30_000, **options),
        population(40_000, shares),
    )
    best = oc.metrics.nll(truth, labels)
    assert oc.metrics.nll(calibrator(x), labels) > 1.3 * best
    for adapted in (oc.adapt(calibrator, shares), oc.adapt(calibrator, scores=x)):
        assert oc.metrics.nll(adapted(x), labels) < 1.03 * best
        assert adapted.report.proportions == pytest.approx(shares.tolist(), abs=0.03)
        assert "CAN CHANGE PREDICTIONS" in str(adapted.report)
    assert calibrator.report.proportions is None


@pytest.mark.parametrize(("width", "rows"), [(5, 30), (5, 3000), (150, 300)])
def test_no_shift_costs_next_to_nothing(width, rows):
    calibrator, (x, labels, _) = fit_on_even_rows(width, 2000), population(9000, torch.ones(width))
    adapted = oc.adapt(calibrator, scores=x[:rows])
    assert oc.metrics.nll(adapted(x), labels) < 1.01 * oc.metrics.nll(calibrator(x), labels)


def test_a_class_that_the_fit_never_saw_is_not_blown_up():
    calibrator, (x, labels, _) = fit_on_even_rows(200, 150), population(4000, torch.ones(200))
    adapted = oc.adapt(calibrator, torch.ones(200))
    assert oc.metrics.nll(adapted(x), labels) < 1.02 * oc.metrics.nll(calibrator(x), labels)


def test_a_detector_that_was_fitted_on_balanced_rows():
    (x, labels, _), (new, answers, truth) = (
        population(20000, torch.tensor(shares)) for shares in ([0.5, 0.5], [0.98, 0.02])
    )
    calibrator, z = oc.fit(x.diff()[:, 0], labels), new.diff()[:, 0]
    for given in ({"proportions": 0.02}, {"proportions": [980, 20]}, {"scores": z}):
        adapted = oc.adapt(calibrator, **given)
        assert oc.metrics.nll(adapted(z), answers) < 1.03 * oc.metrics.nll(truth, answers)


def test_each_label_of_many():
    def tagged(shares):
        labels = torch.rand(9000, 3) < shares
        return 3 * torch.randn(9000, 3) + 6 * labels, labels

    shares = torch.tensor([0.5, 0.05, 0.8])
    calibrator, (z, _) = oc.fit(*tagged(torch.tensor(0.5)), multilabel=True), tagged(shares)
    for adapted in (oc.adapt(calibrator, shares), oc.adapt(calibrator, scores=z)):
        torch.testing.assert_close(adapted.predict_proba(z).mean(0), shares, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", FITS)
def test_any_calibrator_adapts_again_without_compounding_and_is_stored(name, tmp_path):
    calibrator, x = fitted(name), scores_for(name, 50, 1)[0]
    shares = torch.linspace(0.1, 0.9, calibrator.num_classes)
    once = oc.adapt(calibrator, shares)
    oc.save(oc.adapt(calibrator, scores=x), tmp_path / "file")
    again = oc.adapt(oc.load(tmp_path / "file"), shares)
    assert not torch.allclose(once.predict_proba(x), calibrator.predict_proba(x), atol=1e-3)
    for other in (again, pickle.loads(pickle.dumps(once))):
        assert_same_bits(other(x), once(x))
        assert other.report == once.report


@pytest.mark.parametrize("name", ["auto", "freed", "two-columns", "multilabel"])
def test_an_adapted_default_is_one_native_call(name, monkeypatch):
    calibrator, x = fitted(name), scores_for(name, 50, 1)[0]
    adapted = oc.adapt(calibrator, torch.full((calibrator.num_classes,), 0.3))
    calls, launch = [], Backend.launch
    monkeypatch.setattr(Backend, "launch", lambda *a, **k: (calls.append(a[1]), launch(*a, **k)))
    with torch.profiler.profile() as profile:
        adapted.predict_proba(x)
    assert len(calls) == 1
    assert not {"aten::add", "aten::softmax"} & {event.name for event in profile.events()}


def test_counts_names_and_zeros():
    calibrator, x = fit_on_even_rows(rows=500, class_names=NAMES), torch.randn(9, 5)
    counts = [60, 25, 10, 5, 0]
    by_name = dict(reversed(list(zip(NAMES, counts, strict=True))))
    expected = oc.adapt(calibrator, [n / 100 for n in counts])(x)
    for given in (counts, by_name, dict(enumerate(counts)), pd.Series(by_name)):
        torch.testing.assert_close(oc.adapt(calibrator, given)(x), expected)
    assert expected.isfinite().all() and expected.softmax(1)[:, 4].max() < 1e-6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"proportions": [1, 2]}, "each of the 5 classes"),
        ({"proportions": [1, 2, 3, 4, -1]}, "not negative"),
        ({"proportions": [0] * 5}, "not all 0"),
        ({"proportions": [1, 2, 3, 4, float("nan")]}, "finite"),
        ({"proportions": {"ant": 1, "fox": 2}}, "names 'fox'"),
        ({"proportions": {"ant": 1}}, "lacks"),
        ({}, "either proportions, or scores"),
        ({"proportions": [1] * 5, "scores": torch.randn(9, 5)}, "either proportions, or scores"),
        ({"scores": torch.randn(9, 4)}, "5 classes"),
        ({"scores": torch.randn(0, 5)}, "no rows"),
        ({"scores": torch.full((9, 5), torch.nan)}, "Row 0 holds NaN"),
        ({"scores": torch.randn(9, 5).softmax(1)}, "probabilities"),
    ],
)
def test_errors(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.adapt(fit_on_even_rows(rows=200, class_names=NAMES), **given)


def test_a_calibrator_from_an_older_file_must_be_fitted_again():
    older = oc.load(Path(__file__).parent / "fixtures" / "v2" / "auto.safetensors")
    with pytest.raises(ValueError, match="Fit it again"):
        oc.adapt(older, [1] * older.num_classes)


@pytest.mark.parametrize("shares", [[0.98, 0.02], [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]], ids=len)
def test_a_fit_on_skewed_rows_adapts_back_to_even_ones(shares):
    def rows(shares):
        labels = torch.tensor(shares).float().multinomial(6000, replacement=True)
        truth = 3 * (torch.randn(6000, len(shares)) + 3 * torch.eye(len(shares))[labels])
        return 2 * truth, labels, truth

    calibrator, (x, labels, truth) = oc.fit(*rows(shares)[:2]), rows([1] * len(shares))
    for adapted in (oc.adapt(calibrator, [1] * len(shares)), oc.adapt(calibrator, scores=x)):
        assert oc.metrics.nll(adapted(x), labels) < 1.12 * oc.metrics.nll(truth, labels)


@pytest.mark.parametrize("name", ["auto", "freed", "two-columns", "paper-oi"])
def test_an_adapted_calibrator_compiles_to_one_graph(name):
    torch.compiler.reset()
    calibrator, x = fitted(name), scores_for(name, 9, 1)[0]
    adapted = oc.adapt(calibrator, torch.arange(calibrator.num_classes) + 1)
    compiled = torch.compile(adapted, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), adapted(x))


def test_thresholds_do_not_outlive_their_proportions():
    calibrator = fit_on_even_rows(rows=200)
    assert calibrator.thresholds == {}
    calibrator.thresholds["answer"] = 0.8
    assert oc.adapt(calibrator, SKEWED).thresholds == {}
    assert calibrator.thresholds == {"answer": 0.8}


def plain_em(p, fitted_share):
    """Each probability of a positive, at the share that these rows make most likely."""
    share = fitted_share
    for _ in range(500):
        moved = (p.logit() + share.logit() - fitted_share.logit()).sigmoid()
        share = moved.mean()
    return moved


@pytest.mark.parametrize(("before", "after"), [(0.02, 0.005), (0.01, 0.04)])
def test_a_rare_class_keeps_its_shift(before, after):
    (x, labels, _), (new, answers, _) = (
        population(rows, torch.tensor([1 - share, share]))
        for rows, share in [(20_000, before), (50_000, after)]
    )
    calibrator, z = oc.fit(x.diff()[:, 0], labels), new.diff()[:, 0]
    rival = plain_em(calibrator.predict_proba(z).double(), labels.double().mean())
    loss = oc.metrics.nll(oc.adapt(calibrator, scores=z)(z), answers)
    assert loss < 1.02 * oc.metrics.nll(rival, answers, probabilities=True)
    assert loss < 0.92 * oc.metrics.nll(calibrator(z), answers)


def test_a_weak_classifier_fitted_on_few_rows_sees_no_shift_where_there_is_none():
    data = real_logits("mmlu_llama13b")
    x, labels = data["test_probs"].log(), data["test_labels"]
    for _ in range(40):
        rows = torch.randperm(len(data["val_labels"]))[:200]
        calibrator = oc.fit(data["val_probs"][rows].log(), data["val_labels"][rows])
        adapted = oc.adapt(calibrator, scores=x)
        assert oc.metrics.nll(adapted(x), labels) < 1.15 * oc.metrics.nll(calibrator(x), labels)


@pytest.mark.parametrize("rows", [1, 50])
def test_scores_that_are_all_alike_show_no_shift(rows):
    calibrator = fit_on_even_rows(rows=500)
    adapted = oc.adapt(calibrator, scores=torch.tensor([[9.0, 0, 0, 0, 0]] * rows))
    assert adapted.report.proportions == pytest.approx([0.2] * 5, abs=0.08)


def test_logits_are_refused_in_the_words_of_a_calibrator_of_probabilities():
    with pytest.raises(ValueError, match="fitted on probabilities"):
        oc.adapt(fitted("probabilities"), scores=torch.randn(9, 6))
