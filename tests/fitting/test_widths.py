"""Every method with its keywords, on each side of every width where the code changes course."""

import pytest
import torch

import order_calib as oc
from order_calib.fitting.methods import linear, networks
from order_calib.fitting.options import METHODS
from tests.samples import miscalibrated

# Curves end at 2, exact knots at 12, leading classes at 16, kept ranks and tiles at 128, the class
# stage's matrix at 256, and whole sorts at 4096. At 1, each row is one score.
WIDTHS = [1, 2, 3, 12, 13, 16, 17, 33, 128, 129, 256, 257, 4096, 4097]
KEYWORDS = [
    {},
    {"keep_predictions": True},
    {"keep_predictions": False},
    {"head": 2},
    {"head": 20},
    {"head": 20, "keep_predictions": False},
    {"hidden": (10, 10)},
    {"hidden": 4, "head": 5},
    {"penalty": 10.0},
    {"multilabel": True},
    {"probabilities": True},
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.quick(width=[width for width in WIDTHS if width != 4096])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("method", METHODS)
def test_each_case_fits_or_is_refused(method, width, monkeypatch):
    # Shapes decide the course that the code takes, and the count of steps does not.
    monkeypatch.setattr(networks, "_EPOCHS", 1)
    monkeypatch.setattr(linear, "_STEPS", 2)
    x, labels = miscalibrated(30, max(width, 2))
    x, fitted = x.diff() if width == 1 else x, 0
    for keywords in KEYWORDS:
        if width == 4096 and method in ("matrix", "dirichlet"):
            pytest.skip("Its optimiser holds gigabytes. Nothing but the limit changes here.")
        given = (x.sigmoid() if width == 1 else x.softmax(1)) if "probabilities" in keywords else x
        answers = torch.rand(x.shape) < x.sigmoid() if "multilabel" in keywords else labels
        try:
            calibrator = oc.fit(given, answers, method=method, **keywords)
        except ValueError as error:
            assert any(word in str(error) for word in ("applies to", "predictions", "at most"))
            continue
        out, fitted = calibrator(given), fitted + 1
        assert out.shape == x.shape and out.isfinite().all()
        if calibrator.report.keeps_order and width > 1 and not calibrator.multilabel:
            assert torch.equal(out.argmax(1), x.argmax(1))
    assert fitted or width > 4096


def test_the_papers_setting_for_wide_rows_learns():
    (x, labels), (new, answers) = miscalibrated(1000, 40), miscalibrated(3000, 40, 1)
    calibrator = oc.fit(x, labels, method="oi", hidden=(10, 10))
    temperature = oc.metrics.nll(new / calibrator.report.temperature, answers)
    assert oc.metrics.nll(calibrator(new), answers) < 0.97 * temperature


def test_a_large_matrix_is_trained_a_fold_at_a_time(monkeypatch):
    x, labels = miscalibrated(500, 6)
    together = oc.fit(x, labels, method="matrix")
    sizes, minimise = set(), linear.minimise
    monkeypatch.setattr(linear, "_WEIGHTS_AT_ONCE", 10)
    monkeypatch.setattr(linear, "minimise", lambda *a: sizes.add(len(a[1])) or minimise(*a))
    apart = oc.fit(x, labels, method="matrix")
    assert sizes == {1} and apart.report.method == "matrix"
    torch.testing.assert_close(apart.predict_proba(x), together.predict_proba(x), atol=0.02, rtol=0)
