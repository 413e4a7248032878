import math

import pytest
import torch
from scipy import stats

import order_calib as oc
from order_calib.thresholds import _chances_of_so_few, for_coverage, for_error


def calibrated(rows, width=5, ties=False):
    x = 3 * torch.randn(rows, width)
    x = x.round() if ties else x
    return x, x.softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize(("rows", "rank"), [(9, 1), (19, 2), (99, 10), (100, 10), (1000, 100)])
def test_coverage_takes_the_conformal_rank(rows, rank):
    x, labels = calibrated(rows)
    p = x.softmax(1)[range(rows), labels]
    threshold = for_coverage(x, labels, 0.9)
    assert type(threshold) is float and threshold == pytest.approx(float(p.kthvalue(rank).values))
    assert (p >= threshold).sum() == rows - rank + 1


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("width", [1, 5])
def test_coverage_is_met_on_average(width, ties):
    x, labels = calibrated(30000, max(width, 2), ties)
    p, x = x.softmax(1)[range(30000), labels], x.diff() if width == 1 else x
    draws = zip(x.split(100), labels.split(100), strict=True)
    met = torch.stack([(p >= for_coverage(*draw, 0.9)).double().mean() for draw in draws]).mean()
    assert 0.895 < met < (0.97 if ties else 0.907)


def test_too_few_rows_promise_nothing():
    x, labels = calibrated(8)
    with pytest.warns(UserWarning, match="takes 9 rows"):
        assert for_coverage(x, labels, 0.9) == 0
    with pytest.warns(UserWarning, match="takes 45 right answers"):
        assert for_error(x, x.argmax(1), 0.05) == math.inf


@pytest.mark.filterwarnings("ignore:These")
@pytest.mark.parametrize(
    ("width", "ties", "error"),
    [(5, False, 0.1), (5, True, 0.1), (1, False, 0.03), (40, False, 0.3)],
)
def test_the_error_promise_is_kept_and_rows_are_answered(width, ties, error):
    x, labels = calibrated(200_000, max(width, 2), ties)
    p, broken, shares = x.softmax(1).amax(1), 0, []
    x = x.diff() if width == 1 else x
    for draw in zip(x.split(1000), labels.split(1000), strict=True):
        answered = p >= for_error(*draw, error)
        broken += bool(answered.any() and 1 - p[answered].mean() > error)
        shares.append(float(answered.double().mean()))
    assert broken <= 0.1 * 200 + 5
    risks = (1 - p.sort(descending=True).values).cumsum(0) / torch.arange(1, len(p) + 1)
    assert sum(shares) / 200 > 0.55 * float((risks <= error).double().mean())


def test_rows_that_are_all_right_are_all_answered():
    x, _ = calibrated(45)
    assert (x.softmax(1).amax(1) >= for_error(x, x.argmax(1), 0.05)).all()


def test_a_wrong_row_at_the_top_does_not_end_the_search():
    x, _ = calibrated(1000)
    labels, order = x.argmax(1), x.softmax(1).amax(1).argsort(descending=True)
    labels[order[:3]] = x[order[:3]].argmin(1)
    assert (x.softmax(1).amax(1) >= for_error(x, labels, 0.03)).all()


def test_the_binomial_walk_is_exact():
    answered = torch.randint(1, 400, (5000,)).cumsum(0)
    wrong = (answered.diff(prepend=answered[:1] * 0) * torch.rand(5000) / 9.5).long().cumsum(0)
    expected = stats.binom.cdf(wrong, answered, 0.05)
    assert _chances_of_so_few(answered, wrong, 0.05).numpy() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("threshold", [for_coverage, lambda *a, **k: for_error(*a, 0.2, **k)])
def test_rows_are_read_as_the_metrics_read_them(threshold):
    x, labels = calibrated(600)
    expected = threshold(x[:500], labels[:500])
    labels[500:], x = 255, torch.cat([x, torch.full((600, 1), -math.inf)], 1)
    assert threshold(x.T[None], labels[None], dim=1, ignore_index=255) == pytest.approx(expected)
    p = x[:500].softmax(1)
    assert threshold(p, labels[:500], probabilities=True) == pytest.approx(expected)
    with pytest.raises(ValueError, match="probabilities=True"):
        threshold(p, labels[:500])


@pytest.mark.parametrize("share", [0, 1, 90, math.nan])
def test_a_rate_lies_between_0_and_1(share):
    x, labels = calibrated(50)
    for name in ("error", "confidence"):
        with pytest.raises(ValueError, match=f"{name} must lie between"):
            oc.thresholds.for_error(x, labels, **{name: share})
    with pytest.raises(ValueError, match="coverage must lie between"):
        oc.thresholds.for_coverage(x, labels, share)
