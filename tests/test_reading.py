"""Every function that reads rows, crossed with every keyword for reading them."""

import inspect
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import order_calib as oc
from order_calib import metrics, plots, thresholds
from order_calib.data.errors import InputError
from tests.samples import miscalibrated

X, LABELS = miscalibrated(300, 4)
X = X.double() / 3
P = X.softmax(1)
TAGS = torch.stack([LABELS < 2, LABELS % 2 == 0, LABELS == 2, LABELS > 0], 1).long()
WORDS = ["ant", "bee", "cat", "dog"]


def drawn(figure):
    ax = figure.axes[0]
    lines = [line.get_ydata() for line in ax.lines]
    return np.concatenate([*lines, *(np.ravel(c.get_offsets()) for c in ax.collections)]).tolist()


def fit(x, labels, **keywords):
    report = oc.fit(x, labels, method="temperature", **keywords).report
    return [report.temperature, report.examples]


def compare(x, labels, **keywords):
    found = metrics.compare({"x": x}, labels, **keywords).metrics["x"]
    return [*found["nll"], *found["ece"]]


def accumulate(x, labels, sample_weight=None, **keywords):
    return metrics.Accumulator(**keywords).update(x, labels, sample_weight).nll()


SUMMED = ["accuracy", "nll", "brier", "ece", "classwise_ece"]
COUNTED = ["adaptive_ece", "debiased_ece", "marginal_error"]
READERS = {
    "fit": fit,
    "compare": compare,
    "Accumulator": accumulate,
    **{name: getattr(metrics, name) for name in SUMMED + COUNTED},
    "reliability": lambda *rows, **keywords: drawn(plots.reliability(*rows, **keywords)),
    "risk_coverage": lambda *rows, **keywords: drawn(plots.risk_coverage(*rows, **keywords)),
    "for_coverage": thresholds.for_coverage,
    "for_error": lambda *rows, **keywords: thresholds.for_error(*rows, 0.35, **keywords),
}
REFUSED = {
    "groups": ["Accumulator", *SUMMED, *COUNTED, "risk_coverage"],
    "sample_weight": [*COUNTED, "for_coverage", "for_error"],
    "multilabel": ["risk_coverage", "for_coverage", "for_error"],
}
every_reader = pytest.mark.parametrize("name", READERS)


def same(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-9)


def with_ignored(labels, label):
    return torch.cat([X, X[:9] * math.nan]), [*labels, *[label] * 9]


SHARES = torch.linspace(1e-6, 1, len(X))[:, None]
NUMBERED = np.array([2, 0, 3, 1])[LABELS]
# Other ways to say what (X, LABELS) says.
FORMS = {
    "dim": ((X.T[None], LABELS[None]), {"dim": 1}),
    "ignore_index": (with_ignored(LABELS.tolist(), 255), {"ignore_index": 255}),
    "probabilities": ((P, LABELS), {"probabilities": True}),
    "probabilities that sum to less": ((P * SHARES, LABELS), {"probabilities": True}),
    "words": ((X, [WORDS[label] for label in LABELS]), {"class_names": WORDS}),
    "words, some ignored": (
        with_ignored([WORDS[label] for label in LABELS], -100),
        {"class_names": WORDS},
    ),
    "names that are numbers": ((X, NUMBERED), {"class_names": [2, 0, 3, 1]}),
    "names in a tensor": ((X, LABELS + 1.0), {"class_names": torch.arange(1, 5)}),
    "names from 1, and 0 ignored": (
        with_ignored((LABELS + 1).tolist(), 0),
        {"class_names": np.arange(1, 5), "ignore_index": 0},
    ),
    "names that are digits": ((X, LABELS), {"class_names": ["10", "2", "0", "1"]}),
}


@every_reader
@pytest.mark.parametrize("form", FORMS)
def test_a_keyword_means_the_same_everywhere(name, form):
    (rows, keywords), read = FORMS[form], READERS[name]
    assert read(*rows, **keywords) == same(read(X, LABELS))


@every_reader
@pytest.mark.parametrize("keyword", REFUSED)
def test_a_keyword_counts_or_is_refused_with_the_reason(name, keyword):
    read, rows = READERS[name], torch.arange(300)
    given, expected = {
        "groups": (
            ((X[rows // 3], LABELS[rows // 3]), rows // 3),
            ((X[rows // 3].view(100, 3, 4), LABELS[rows // 3].view(100, 3)), {}),
        ),
        "sample_weight": (((X, LABELS), (rows < 200).double()), ((X[:200], LABELS[:200]), {})),
        "multilabel": (((X[:, :1], TAGS[:, :1]), True), ((X[:, 0], TAGS[:, 0]), {})),
    }[keyword]
    if name in REFUSED[keyword]:
        with pytest.raises(InputError, match=rf"^{keyword} does not apply here\. \w+") as caught:
            read(*given[0], **{keyword: given[1]})
        assert caught.value.option == keyword
    else:
        assert read(*given[0], **{keyword: given[1]}) == same(read(*expected[0]))


@every_reader
@pytest.mark.parametrize("probabilities", [None, True])
def test_rows_of_different_lengths_are_padded_with_masks(name, probabilities):
    lengths = torch.where((LABELS < 2) & (torch.arange(300) % 2 == 0), 2, 4)
    padded = X.masked_fill(torch.arange(4) >= lengths[:, None], -math.inf)
    scores = padded.softmax(1) if probabilities else X
    rows = [row[:length].tolist() for row, length in zip(scores, lengths, strict=True)]
    read = READERS[name]
    for given in (rows, pd.Series(rows)):
        assert read(given, LABELS, probabilities=probabilities) == same(read(padded, LABELS))


@pytest.mark.parametrize("probabilities", [None, True])
def test_a_calibrator_serves_rows_of_different_lengths(probabilities):
    calibrator = oc.fit(P if probabilities else X, LABELS, probabilities=probabilities)
    rows = [[1, 0], [0.5, 0.3, 0.2]] if probabilities else [[3, 0], [0.5, 0.3, -2.2]]
    served = calibrator.predict_proba(rows)
    assert (served == 0).tolist() == [[False, False, True, True], [False, False, False, True]]
    assert served.sum(1).tolist() == pytest.approx([1, 1]) and served[1, 0] > served[1, 1]
    assert oc.adapt(calibrator, scores=rows).report.proportions is not None


@every_reader
def test_scores_from_0_to_1_must_be_called_one_kind_or_the_other(name):
    read, masked = READERS[name], torch.cat([P * SHARES, torch.full((300, 1), -1e9)], 1)
    for scores in (P * SHARES, X.sigmoid(), masked):
        with pytest.raises(InputError, match="probabilities=True") as caught:
            read(scores, LABELS)
        assert caught.value.option == "probabilities"
    assert read(X.sigmoid(), LABELS, probabilities=False) == same(read(X.sigmoid() - 3, LABELS))
    with pytest.raises(InputError, match="sum to 1 or less"):
        read(X.sigmoid(), LABELS, probabilities=True)


def test_what_is_taken_for_logits_unasked():
    assert metrics.nll(torch.full((4, 4), 0.1), [0] * 4) == pytest.approx(math.log(4))
    with pytest.raises(InputError, match="these are probabilities"):
        metrics.nll(torch.full((5, 4), 0.1), [0] * 5)
    with pytest.raises(InputError, match="these are probabilities"):
        metrics.nll([[0.3, 0.7]], [0])
    for width in (1, 4, 50):  # tiny scores of both signs
        loss = metrics.nll(1e-5 * torch.randn(300, width), LABELS % 2)
        assert loss == pytest.approx(math.log(max(width, 2)), rel=1e-4)
    assert metrics.nll(torch.zeros(300, 50), LABELS) == pytest.approx(math.log(50))
    with pytest.raises(InputError, match="these are probabilities"):  # rounding is no second sign
        metrics.nll([*P[1:, 0].tolist(), -1e-7], LABELS == 0)


def test_the_default_ignores_a_rows_sum_and_a_method_that_sees_it_refuses():
    short = P * SHARES
    served = oc.fit(short, LABELS, probabilities=True).predict_proba(short)
    torch.testing.assert_close(served, oc.fit(X, LABELS).predict_proba(X), atol=1e-4, rtol=0)
    for options in ({"method": "diag"}, {"method": "vector"}, {"method": "oi", "hidden": 3}):
        with pytest.raises(InputError, match="Row 0 sums to less than 1"):
            oc.fit(short, LABELS, probabilities=True, **options)
    assert oc.fit(P.round(decimals=1), LABELS, probabilities=True, method="vector").probabilities


def test_exact_zeros_in_rows_that_sum_to_little_are_not_impossible():
    p = (3 * torch.randn(600, 4)).softmax(1).round(decimals=1)
    short = 1e-4 * p
    calibrator = oc.fit(short, p.multinomial(1)[:, 0], probabilities=True)
    assert calibrator.predict_proba(short)[p == 0].median() > 1e-6


@every_reader
def test_errors_carry_their_row_and_their_option(name):
    labels = LABELS + 1
    labels[7] = 0
    with pytest.raises(InputError, match="Row 7 has a wrong label: 0 is none") as caught:
        READERS[name](X, labels, class_names=[1, 2, 3, 4])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.row, error.option) == (7, "ignore_index")
    assert str(error) == f"Row 7 {error.fault} {error.advice}"


@every_reader
def test_logits_that_are_smaller_than_their_labels(name):
    logits, masks = torch.randn(2, 5, 4, 4), torch.randint(5, (2, 16, 16))
    with pytest.raises(InputError, match="Resize the logits") as caught:
        READERS[name](logits, masks, dim=1)
    assert "dim" not in str(caught.value)
    with pytest.raises(InputError, match="Check that dim"):
        READERS[name](logits, masks[:, :4, :4])


@pytest.mark.parametrize("name", REFUSED["multilabel"])
def test_a_threshold_takes_one_label_at_a_time(name):
    with pytest.raises(InputError, match="one label at a time") as caught:
        READERS[name](X, TAGS)
    assert "multilabel=" not in str(caught.value)


UNLABELLED = {
    "adapt": lambda fitted, x, **keywords: (
        oc.adapt(fitted, scores=x, **keywords).report.proportions
    ),
    "confidence": lambda fitted, x, **keywords: drawn(plots.confidence(fitted, x, **keywords)),
}


@pytest.mark.parametrize("name", UNLABELLED)
def test_unlabelled_rows_are_read_as_their_calibrator_takes_them(name):
    read, calibrator = UNLABELLED[name], oc.fit(X, LABELS, method="temperature")
    for form in ("dim", "probabilities that sum to less", "words"):
        (x, labels), keywords = FORMS[form]
        fitted = oc.fit(x, labels, method="temperature", **keywords)
        assert read(fitted, x) == pytest.approx(read(calibrator, X), rel=1e-4)
    for keyword in ("dim", "ignore_index", "multilabel", "class_names", "sample_weight", "groups"):
        with pytest.raises(InputError, match="as the calibrator takes them"):
            read(calibrator, X, **{keyword: 0})
    with pytest.raises(InputError, match="probabilities=False"):
        read(calibrator, P)
    with pytest.raises(InputError, match="fitted on the other"):
        read(calibrator, P, probabilities=True)
    assert read(calibrator, P, probabilities=False) == same(read(calibrator, P - 3))


def test_help_shows_the_keywords_that_a_function_takes():
    functions = {name: getattr(metrics, name) for name in ["Accumulator", *SUMMED, *COUNTED]}
    functions |= {"fit": oc.fit, "compare": metrics.compare}
    functions |= {name: getattr(plots, name) for name in ("reliability", "risk_coverage")}
    functions |= {name: getattr(thresholds, name) for name in ("for_coverage", "for_error")}
    for name, function in functions.items():
        shown = inspect.signature(function).parameters
        assert {"dim", "ignore_index", "probabilities", "class_names"} <= shown.keys()
        assert shown["ignore_index"].default == -100 and "description" not in shown
        for keyword in ("groups", "multilabel"):
            assert (keyword in shown) == (name not in REFUSED[keyword])


def test_names_set_the_width_of_batches_whose_rows_differ_in_length():
    batches = [([[1, 2], [1, 2, 3]], [0, 1]), ([[2, 1], [4, 2, 3, 1]], [0, 1])] * 5
    assert oc.fit(batches, class_names=WORDS).num_classes == 4


def test_a_mapping_is_no_list_of_names():
    with pytest.raises(InputError, match="needs a list of 4"):
        metrics.nll(X, LABELS, class_names={3: "dog", 0: "ant", 1: "bee", 2: "cat"})


def test_only_labels_call_for_resizing():
    with pytest.raises(InputError, match="sample_weight needs one entry") as caught:
        metrics.nll(torch.randn(2, 5, 4, 4), torch.ones(2, 4, 4), dim=1, sample_weight=[1, 2])
    assert "Resize" not in str(caught.value)
