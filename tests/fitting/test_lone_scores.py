"""One score a row, two columns, and many labels."""

import math

import pytest
import torch
from sklearn.linear_model import LogisticRegression

import order_calib as oc
from tests.samples import real_logits

SWEEP = torch.linspace(-30, 30, 6001)


def detector(rows):
    labels = (torch.rand(rows) < 0.01).long()
    return 2.5 * (torch.randn(rows) + 2.5 * labels) - 3.125, labels


@pytest.mark.parametrize("rows", [2000, 20000])
def test_a_rare_class_comes_near_platt_and_never_falls(rows):
    (z, labels), (new, new_labels) = detector(rows), detector(100_000)
    calibrator, platt = oc.fit(z, labels), LogisticRegression(C=1e6).fit(z[:, None], labels)
    assert oc.metrics.nll(calibrator(new), new_labels) < 1.03 * oc.metrics.nll(
        platt.decision_function(new[:, None]), new_labels
    )
    assert (calibrator(SWEEP).diff() / SWEEP.diff()).min() > 0.1
    assert not calibrator.report.keeps_order


@pytest.mark.parametrize("keep", [None, True, False])
def test_two_columns_keep_the_ranking_of_rows(keep):
    z, labels = detector(4000)
    calibrator = oc.fit(torch.stack([0 * z, z], 1), labels, keep_predictions=keep)
    out = calibrator(torch.stack([0 * SWEEP, SWEEP], 1) + 3).diff()[:, 0]
    assert (out.diff() >= 0).all()
    assert torch.equal(out.sign(), (SWEEP + 3 - 3).sign()) == (keep is not False)


def test_the_zero_moves_unless_it_is_pinned():
    z, labels = detector(4000)
    assert oc.fit(z, labels, keep_predictions=True)(
        torch.tensor([-1e-30, 0, 1e-30])
    ).sign().tolist() == [-1, 0, 1]
    unbiased = oc.fit(3 * z, torch.rand(4000) < z.sigmoid())
    assert 0 < unbiased(torch.zeros(1)).abs() < 0.2 and not unbiased.report.keeps_order


def test_masks_and_bad_scores():
    calibrator = oc.fit(*detector(2000))
    p = calibrator.predict_proba(torch.tensor([-math.inf, -1e9, math.nan, math.inf, 3e38]))
    assert p.nan_to_num(-1).tolist() == [0, 0, -1, 1, 1]
    pair = oc.fit(torch.tensor([[0.0, 2], [2, 0]] * 50), [1, 0, 1, 0, 0, 0] * 16 + [1, 0] * 2)
    assert pair.predict_proba(torch.tensor([[-1e9, -3], [2, -math.inf]])).tolist() == [
        [0, 1],
        [1, 0],
    ]


def test_probabilities_of_exactly_0_and_1():
    truth = torch.rand(6000)
    labels, p = (
        torch.rand(6000) < 0.1 + 0.8 * truth,
        (truth * 1.4 - 0.2).clamp(0, 1).round(decimals=1),
    )
    out = oc.fit(p, labels, probabilities=True).predict_proba(torch.tensor([0, 0.5, 1]))
    torch.testing.assert_close(out, torch.tensor([0.17, 0.5, 0.83]), atol=0.04, rtol=0)


def test_a_probability_that_rounding_took_past_an_end_is_that_end(backend):
    z, labels = detector(2000)
    calibrator = oc.fit(z.sigmoid(), labels, probabilities=True)
    ends, past = (calibrator(torch.tensor(p)) for p in ([0.0, 1.0], [-1e-7, 1.0000001]))
    assert torch.equal(ends, past)


def tagger(rows, offsets):
    truth = 2 * torch.randn(rows, len(offsets)) - torch.linspace(1, 9, len(offsets))
    return 2 * truth + offsets, torch.rand(truth.shape) < truth.sigmoid(), truth


@pytest.mark.parametrize("spread", [0, 3])
def test_each_label_gets_its_map_and_rare_ones_borrow(spread):
    offsets = 4 + spread * torch.randn(12) * (torch.arange(12) < 6)
    (z, labels, _), (new, new_labels, truth) = tagger(1500, offsets), tagger(40000, offsets)
    assert labels[:, -1].sum() <= 3
    out = oc.fit(z, labels, multilabel=True)(new)
    for columns, most in [(slice(0, 6), 1.01), (slice(9, None), 1.12)]:
        ours, best = (
            oc.metrics.nll(t[:, columns].flatten(), new_labels[:, columns].flatten())
            for t in (out, truth)
        )
        assert ours < most * best


def test_each_label_moves_by_its_own_bias():
    truth = 2 * torch.randn(3000, 4)
    calibrator = oc.fit(
        2 * truth + torch.tensor([0, 0, 3, 0]),
        torch.rand(3000, 4) < truth.sigmoid(),
        multilabel=True,
    )
    moved = calibrator(torch.zeros(4))
    torch.testing.assert_close(moved, torch.tensor([0, 0, -1.5, 0]), atol=0.2, rtol=0)
    assert (calibrator(SWEEP[:, None].expand(-1, 4)).diff(dim=0) > 0).all()


def test_many_labels_along_another_axis_with_some_unknown():
    z, labels, _ = tagger(600, torch.full((3,), 2.0))
    labels, unknown = labels.long(), torch.rand(600, 3) < 0.2
    expected = oc.fit(z, labels.masked_fill(unknown, -100), multilabel=True)(z)
    calibrator = oc.fit(
        z.masked_fill(unknown, math.nan).T[None],
        labels.masked_fill(unknown, 255).T[None],
        multilabel=True,
        dim=1,
        ignore_index=255,
    )
    torch.testing.assert_close(calibrator(z.T[None])[0].T, expected)


def test_speaker_verification():
    data = real_logits("speaker_fvcaus")
    val, test = (data[f"{split}_logits"].diff()[:, 0] for split in ("val", "test"))
    assert oc.metrics.nll(oc.fit(val, data["val_labels"])(test), data["test_labels"]) < 0.002
