"""Probabilities that are served in place of logits, and the reverse."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch

import order_calib as oc
from tests.samples import miscalibrated

X, LABELS = miscalibrated(400, 10)
PAIRS, SIDES = miscalibrated(400, 2)


@pytest.mark.parametrize("options", [{}, {"method": "temperature"}, {"method": "vector"}], ids=str)
def test_one_float32_row_of_ten_probabilities_is_refused(options, tmp_path):
    oc.save(oc.fit(X, LABELS, **options), tmp_path / "file")
    calibrator = oc.load(tmp_path / "file")
    for serve in (calibrator, calibrator.predict_proba):
        with pytest.raises(ValueError, match="fitted on logits, and every row"):
            serve(X[:1].softmax(1))


def test_few_short_rows_could_be_logits():
    calibrator, p = oc.fit(PAIRS, SIDES), (PAIRS / 8).softmax(1).bfloat16()
    assert calibrator(p[:1]).isfinite().all() and calibrator(p[:1].repeat(99, 1)).isfinite().all()
    with pytest.raises(ValueError, match="these are probabilities"):
        calibrator(p)


def test_single_scores_need_enough_rows():
    z = PAIRS.diff()[:, 0]
    calibrator = oc.fit(z, SIDES)
    assert calibrator(z[:20].sigmoid()).isfinite().all()
    assert calibrator(torch.zeros(500)).isfinite().all()
    with pytest.raises(ValueError, match="every score lies from 0 to 1"):
        calibrator((z / 8).sigmoid())


def test_logits_that_mostly_lie_from_0_to_1_are_served():
    z = torch.cat([torch.rand(399), torch.tensor([1.5])])
    assert oc.fit(z, torch.rand(400) < z)(z[:399]).isfinite().all()


def test_logits_are_refused_by_a_calibrator_of_probabilities():
    with pytest.raises(ValueError, match="fitted on probabilities"):
        oc.fit(X.softmax(1), LABELS, probabilities=True)(X[:1])


def test_what_does_not_check():
    p = X[:5].softmax(1)
    assert oc.fit(X, LABELS, probabilities=False)(p).isfinite().all()
    exported = torch.export.export(oc.fit(X, LABELS), (X[:5],)).module()
    assert exported(p).isfinite().all()
    older = oc.load(Path(__file__).parent / "fixtures" / "v2" / "auto.safetensors")
    assert older(torch.randn(5, older.num_classes).softmax(1)).isfinite().all()


@pytest.mark.parametrize("decimals", [2, 4])
def test_probabilities_that_were_rounded_need_more_rows(decimals):
    calibrator, p = oc.fit(X, LABELS), (X / 4).softmax(1).round(decimals=decimals)
    inexact = p[(p.sum(1) - 1).abs() > 2e-5]
    assert calibrator(inexact[:20]).isfinite().all()
    with pytest.raises(ValueError, match="these are probabilities"):
        calibrator(p)


def test_a_frame_with_the_classes_in_another_order_is_refused():
    names = list("jihgfedcba")
    frame = pd.DataFrame(X, columns=names)
    calibrator = oc.fit(frame, LABELS, class_names=names)
    assert torch.equal(calibrator(frame), calibrator(X))
    with pytest.raises(ValueError, match="another order"):
        calibrator(frame[sorted(names)])
    with pytest.raises(ValueError, match="another order"):
        oc.fit(frame, LABELS, class_names=sorted(names))


def test_a_detector_serves_its_own_scores_in_sorted_batches():
    z = torch.randn(40000)
    calibrator = oc.fit(z[:2000], torch.rand(2000) < z[:2000].sigmoid())
    batches = z.sort().values.split(100)
    assert torch.equal(torch.cat([calibrator(batch) for batch in batches]), calibrator(z).sort()[0])


def test_the_wiring_is_checked_until_real_logits_have_been_served(tmp_path):
    calibrator, one_hot = oc.fit(X, LABELS), torch.eye(10)[:1]
    torch.export.export(calibrator, (X[:5],))
    oc.adapt(calibrator, scores=X)
    oc.plots.confidence(calibrator, X)
    for no_evidence in (torch.nan, torch.inf, -torch.inf, -1e9):
        calibrator(torch.full((1, 10), 0.1).index_fill(1, torch.tensor(3), no_evidence))
    with pytest.raises(ValueError, match="these are probabilities") as caught:
        calibrator(one_hot)
    assert "lookalike_share" not in str(caught.value)

    calibrator(X[:1])
    assert calibrator(one_hot).isfinite().all()
    oc.save(calibrator, tmp_path / "file")
    for stored in (oc.load(tmp_path / "file"), pickle.loads(pickle.dumps(calibrator))):
        with pytest.raises(ValueError, match="these are probabilities"):
            stored(one_hot)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_spoiled_row_never_refuses_a_batch_of_probabilities(bad):
    p = X.softmax(1)
    calibrator, spoiled = oc.fit(p, LABELS, probabilities=True), p.clone()
    spoiled[0, :2] = torch.tensor([bad, 7.0])
    out = calibrator(spoiled)
    assert out[0].isnan().all() and torch.equal(out[1:], calibrator(p)[1:])
    with pytest.raises(ValueError, match="fitted on probabilities"):
        calibrator(torch.cat([spoiled[:1], X[:1]]))
