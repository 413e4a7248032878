"""Rows that belong together, and rows that only seem to."""

import pytest
import torch

import order_calib as oc
from order_calib.data.description import Description
from order_calib.data.independence.examples import examples_of
from order_calib.data.reader import Batch
from tests.samples import assert_same_bits, miscalibrated, real_logits


def calibrated(rows, width=10):
    x = 3 * torch.randn(rows, width)
    return x, x.softmax(1).multinomial(1)[:, 0]


def found(x, labels, groups=None):
    return examples_of(Batch(Description(), x, labels, None, groups))


def copied(order, noise):
    x, labels = miscalibrated(200, 10)
    return x[order] + noise * torch.randn(len(order), 10), labels[order]


TILED, NEIGHBOURS = torch.arange(200).repeat(15), torch.arange(200).repeat_interleave(15)
DEPENDENT = {
    "repeated": lambda: copied(TILED, 0),
    "shuffled copies": lambda: copied(TILED[torch.randperm(3000)], 0),
    "oversampled": lambda: copied(torch.cat([TILED[:200], torch.randint(60, (2000,))]), 0),
    "runs": lambda: copied(NEIGHBOURS, 0.3),
    "first axis": lambda: [t.unflatten(0, (200, 15)) for t in copied(NEIGHBOURS, 0.3)],
    "one long sequence": lambda: [t[None] for t in copied(NEIGHBOURS, 0.3)],
}


def loss_on_new_rows(calibrator):
    x, labels = miscalibrated(10000, 10, seed=1)
    return oc.metrics.nll(calibrator(x), labels)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_fit_as_their_originals_do(name):
    x, labels = DEPENDENT[name]()
    calibrator, temperature = oc.fit(x, labels), oc.fit(x, labels, method="temperature")
    assert loss_on_new_rows(calibrator) < 1.02 * loss_on_new_rows(temperature)
    assert calibrator.report.examples <= 400


def test_copies_that_are_said_to_be_independent_are_overfitted():
    """So the test above can fail."""
    x, labels = DEPENDENT["repeated"]()
    misled = oc.fit(x, labels, groups=range(3000))
    assert loss_on_new_rows(misled) > 1.1 * loss_on_new_rows(oc.fit(x, labels))


def test_groups_name_what_nothing_else_can():
    order = TILED[torch.randperm(3000)]
    x, labels = copied(order, 0.3)
    named = oc.fit(x, labels, groups=[f"patient {n}" for n in order.tolist()])
    assert named.report.examples == 200
    assert loss_on_new_rows(named) < 1.02 * loss_on_new_rows(oc.fit(*miscalibrated(200, 10)))
    assert oc.fit(x, labels, groups=range(3000)).report.examples == 3000
    stream = zip(x.split(700), labels.split(700), [None] * 5, order.split(700), strict=True)
    assert_same_bits(oc.fit(stream)(x), oc.fit(x, labels, groups=order)(x))


def test_each_batch_brings_its_own_first_axis():
    x, labels = (t.unflatten(0, (40, 10)) for t in calibrated(400))
    assert oc.fit(zip(x.split(4), labels.split(4), strict=True)).report.examples == 40


def test_the_penalty_goes_by_example():
    x, labels = miscalibrated(300, 6)
    once, repeated = (
        oc.fit(x.repeat(n, 1), labels.repeat(n), guard=False, method="op") for n in (1, 20)
    )
    assert (once.predict_proba(x) - repeated.predict_proba(x)).abs().mean() < 0.005
    widths = [high - low for low, high in (c.report.gain_interval for c in (once, repeated))]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


ORDERS = {
    "as they are": lambda x, labels: slice(None),
    "by label": lambda x, labels: labels.argsort(stable=True),
    "shards by label": lambda x, labels: (labels + torch.arange(3000) // 400 * 300).argsort(),
    "by prediction": lambda x, labels: x.argmax(1).argsort(stable=True),
    "by confidence": lambda x, labels: x.softmax(1).amax(1).argsort(),
}


@pytest.mark.parametrize("width", [2, 10, 300])
@pytest.mark.parametrize("name", ORDERS)
def test_independent_rows_stay_apart_in_any_order(name, width):
    x, labels = miscalibrated(3000, width)
    order = ORDERS[name](x, labels)
    assert found(x[order], labels[order]).total == 3000


@pytest.mark.parametrize("shape", [(1, 3000), (3, 1000), (30, 100)])
def test_independent_rows_keep_their_gain_in_any_shape(shape):
    (x, labels), (new, new_labels) = miscalibrated(3000, 6), miscalibrated(5000, 6, 1)
    flat, shaped = oc.fit(x, labels), oc.fit(x.unflatten(0, shape), labels.unflatten(0, shape))
    assert oc.metrics.nll(shaped(new), new_labels) < 1.005 * oc.metrics.nll(flat(new), new_labels)


def test_rows_that_are_equal_by_chance_stay_apart():
    x = torch.randn(5000, 3).mul(2).round()
    assert found(x, x.softmax(1).multinomial(1)[:, 0]).total == 5000


@pytest.mark.parametrize("name", ["credit_forest", "letter_forest"])
def test_real_forests_are_independent(name):
    data = real_logits(name)
    report = oc.fit(data["val_probs"], data["val_labels"], probabilities=True).report
    assert report.examples == report.rows


def test_real_copies():
    data = real_logits("cifar10_wrn_focal")
    calibrator = oc.fit(data["val_logits"][:500].repeat(20, 1), data["val_labels"][:500].repeat(20))
    x, labels = data["test_logits"], data["test_labels"]
    assert oc.metrics.nll(calibrator(x), labels) < 1.02 * oc.metrics.nll(
        x / calibrator.report.temperature, labels
    )


@pytest.mark.parametrize("seed", range(6))
def test_rare_events_are_not_taken_for_runs_or_copies(seed):
    torch.manual_seed(seed)
    z, labels = torch.randn(2000) - 3, (torch.arange(2000) % 400 == 7 * seed).long()
    for rows in (50, 1000):
        assert found(z[:rows], labels[:rows]).total == rows
    labels = (torch.rand(2000) < 0.02).long()
    order = torch.cat([torch.arange(2000), labels.nonzero()[:, 0].repeat(30)])
    order = order[torch.randperm(len(order))]
    assert found((z + 3 * labels)[order], labels[order]).joined_by == ("copies",)


def test_the_report_says_when_all_rows_are_one_image():
    assert "a few images or sequences" in oc.fit(*DEPENDENT["one long sequence"]()).report.notes[1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("rows", "width", "size"), [(100, 1000, 5), (30, 150, 2)])
def test_few_rows_in_groups_whose_errors_have_no_variance(rows, width, size):
    """Each row is alone in its predicted class, so nothing shows how the errors vary."""
    x = torch.randn(rows, width) + 9 * torch.eye(width)[:rows]
    labels = torch.arange(rows).index_fill(0, torch.arange(0, rows, 4), width - 1)
    expected = oc.fit(x, labels).report.temperature
    grouped = oc.fit(x, labels, groups=torch.arange(rows) // size)
    shaped = oc.fit(x.view(-1, size, width), labels.view(-1, size))
    for calibrator in (grouped, shaped):
        assert calibrator.report.temperature == pytest.approx(expected)
