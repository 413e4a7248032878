import math

import pytest
import torch
from scipy import stats

import order_calib as oc
from order_calib.thresholds import SERVING_ERROR, _chances_of_so_few, for_coverage, for_error
from tests.samples import real_logits


def calibrated(rows, width=5, ties=False):
    x = 3 * torch.randn(rows, width)
    x = x.round() if ties else x
    return x, x.softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize(("rows", "rank"), [(9, 1), (19, 2), (99, 10), (100, 10), (1000, 100)])
def test_coverage_takes_the_conformal_rank(rows, rank):
    x, labels = calibrated(rows)
    p = x.softmax(1)[range(rows), labels]
    threshold = for_coverage(x, labels, 0.9)
    assert type(threshold) is float
    assert threshold == pytest.approx(float(p.kthvalue(rank).values), rel=1.01 * SERVING_ERROR)
    assert threshold < p.kthvalue(rank).values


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


def images(count, pixels=100, noise=0.05):
    """Pixels that share their image's label, and nearly its logits."""
    x, labels = calibrated(count)
    return x[:, None] + noise * torch.randn(count, pixels, 5), labels[:, None].expand(-1, pixels)


@pytest.mark.filterwarnings("ignore:These")
@pytest.mark.parametrize("error", [0.1, 0.25])
def test_alike_pixels_keep_the_promise(error):
    p, broken = calibrated(100_000)[0].softmax(1).amax(1), 0
    for _ in range(200):
        answered = p >= for_error(*images(50), error)
        broken += bool(answered.any() and 1 - p[answered].mean() > error)
    assert broken <= 0.14 * 200


def test_many_images_still_answer_most_rows():
    p = calibrated(100_000)[0].softmax(1).amax(1)
    assert (p >= for_error(*images(400), 0.25)).double().mean() > 0.5


@pytest.mark.parametrize("threshold", [for_coverage, lambda *a, **k: for_error(*a, 0.25, **k)])
def test_groups_of_copies_count_as_their_originals(threshold):
    x, labels = calibrated(1000)
    rows = torch.randperm(20_000) % 1000
    expected = threshold(x, labels)
    assert threshold(x[rows], labels[rows], groups=rows) == pytest.approx(expected, abs=0.02)
    # Groups whose rows are independent cost nothing.
    assert threshold(x, labels, groups=torch.arange(1000) // 10) == expected


def test_groups_with_no_variance_count_as_one_row_each():
    x = 3 * torch.randn(45, 100, 5)
    assert for_error(x, x.argmax(2), 0.05) < 1
    with pytest.warns(UserWarning, match="4400 rows, which count as 44 independent ones"):
        assert for_error(x[:44], x[:44].argmax(2), 0.05) == math.inf


def test_the_image_to_be_served_counts_as_a_whole():
    x, labels = images(14, 20, noise=0.0)
    assert for_coverage(x, labels, 0.7) == for_coverage(x[:, 0], labels[:, 0], 0.7)


def test_the_warning_names_the_cause():
    x, labels = calibrated(5000)
    with pytest.warns(UserWarning, match="wrong too often") as caught:
        assert for_error(x, labels.roll(1), 0.05) == math.inf
    assert "45" not in str(caught[0].message) and caught[0].filename == __file__


@pytest.mark.parametrize("width", [1, 5])
def test_each_class_gets_the_threshold_of_its_own_rows(width):
    x, labels = calibrated(4000, max(width, 2))
    scores = x.diff() if width == 1 else x
    covering = for_coverage(scores, labels, 0.9, per_class=True)
    answering = for_error(scores, labels, 0.1, per_class=True)
    assert covering.shape == answering.shape == x.shape[1:]
    for c in range(x.shape[1]):
        true, predicted = labels == c, x.argmax(1) == c
        assert covering[c] == for_coverage(scores[true], labels[true], 0.9)
        assert answering[c] == for_error(scores[predicted], labels[predicted], 0.1)


def test_a_class_with_too_few_rows_promises_nothing():
    x, labels = calibrated(3000, 3)
    x = torch.cat([x, torch.full((3000, 2), -30.0)], 1)
    with pytest.warns(UserWarning, match="Class 3: These 0 rows.*other classes, 1 fail"):
        assert (for_coverage(x, labels, per_class=True) == 0).tolist() == [0, 0, 0, 1, 1]
    with pytest.warns(UserWarning, match="Class 3: No row is predicted"):
        assert for_error(x, labels, 0.2, per_class=True).isinf().tolist() == [0, 0, 0, 1, 1]


def test_the_rare_class_of_a_real_forest_is_covered():
    data = real_logits("credit_forest")
    calibrator = oc.fit(data["val_probs"], data["val_labels"], probabilities=True)
    out, labels, met = calibrator(data["test_probs"]), data["test_labels"], []
    for _ in range(20):
        held, new = torch.randperm(len(out)).chunk(2)
        lists = out[new].softmax(1) >= for_coverage(out[held], labels[held], per_class=True)
        met.append(lists[labels[new] == 1, 1].double().mean())
    assert torch.stack(met).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("depth", [1.0, 40.0])
def test_a_tie_at_the_threshold_survives_a_servers_error(width, depth):
    x = torch.tensor([0, -depth, -depth - 1]).repeat(200, 1)[:, : max(width, 2)]
    scores = x.diff() if width == 1 else x
    threshold = for_coverage(scores, [1] * 200, 0.9)
    served = (x.double() - torch.eye(x.shape[1])[1] * SERVING_ERROR).softmax(1).float()
    assert (served[:, 1] >= threshold).all() and threshold > 0.999 * served[0, 1]


def test_rows_that_a_server_may_take_for_a_tie_are_answered_together_or_not_at_all():
    z = torch.tensor([2.0] * 500 + [2.0 - 1e-6] * 500)
    threshold = for_error(z, [1] * 500 + [0] * 500, 0.05)
    assert (z[-1] + SERVING_ERROR / 2).sigmoid() < threshold


def test_a_class_that_is_never_predicted_is_named_as_the_cause():
    z = -1 - torch.rand(500)
    with pytest.warns(UserWarning, match="Class 1: No row is predicted as this class"):
        found = oc.thresholds.for_error(z, torch.zeros(500).long(), per_class=True)
    assert found[1] == math.inf


def test_rows_that_err_together_are_not_blamed_on_the_classifier():
    # Two images of a hundred are wrong all over, so independent rows would promise 4 %.
    labels = (torch.arange(100) < 2).long()[:, None].expand(100, 50)
    logits = torch.tensor([1.0, 0.0]).expand(100, 50, 2) + torch.randn(100, 50, 1)
    with pytest.warns(UserWarning, match="independent ones.*Bring more examples"):
        assert oc.thresholds.for_error(logits, labels, 0.04) == math.inf
