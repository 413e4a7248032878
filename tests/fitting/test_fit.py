import json
import math
import re
from typing import NamedTuple

import pytest
import torch
from torch import nn

import order_calib as oc
from tests.samples import (
    DTYPES,
    FITS,
    LONE_FITS,
    assert_same_bits,
    assert_strict_order,
    assert_weak_order,
    fitted,
    hard_rows,
    miscalibrated,
    real_logits,
    scores_for,
)


def ratio_to_temperature(calibrator, x, labels):
    return oc.metrics.nll(calibrator(x), labels) / oc.metrics.nll(
        x / calibrator.report.temperature, labels
    )


@pytest.mark.parametrize(
    "name", [name for name in FITS if name not in ("temperature", "probabilities", *LONE_FITS)]
)
def test_every_method_beats_temperature_on_new_rows(name):
    calibrator = fitted(name)
    assert ratio_to_temperature(calibrator, *scores_for(name, 20000, 1)) < 1
    assert calibrator.report.keeps_order == (
        name not in ("vector", "dirichlet", "unconstrained", "freed")
    )
    assert not calibrator(torch.randn(2, 6)).requires_grad


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["auto", "paper-oi", "paper-op", "head", "temperature", "diag"])
def test_order_and_the_margin_at_the_top(backend, name, dtype):
    x = hard_rows(6, dtype)
    x = x[x.isfinite().any(1)]
    f = fitted(name).to(x.device)(x)
    is_strict = name in ("auto", "paper-oi", "paper-op")
    (assert_strict_order if is_strict else assert_weak_order)(
        x.masked_fill(x <= -65504, -65504), f.masked_fill(x <= -65504, -1e30)
    )
    assert (f[x == x.amax(1, True)] == 0).all()
    assert (f[x < x.amax(1, True)] <= -(2**-20)).all()


@pytest.mark.parametrize(
    "name", [name for name in FITS if name not in ("probabilities", *LONE_FITS)]
)
def test_masks_get_no_probability(name):
    x = torch.randn(3, 6)
    x[0, :2], x[1, 1:] = -math.inf, -1e9
    p = fitted(name).predict_proba(x)
    assert torch.equal(p == 0, x < -1e8)


@pytest.mark.parametrize("method", ["auto", "op", "matrix"])
def test_a_calibrated_classifier_is_left_alone(method):
    x = 2 * torch.randn(21000, 10)
    labels = x.softmax(1).multinomial(1)[:, 0]
    calibrator = oc.fit(x[:300], labels[:300], method=method)
    assert calibrator.report.gain >= 0
    assert ratio_to_temperature(calibrator, x[300:], labels[300:]) < 1.005
    if method == "auto":
        assert calibrator.report.method == "temperature"
        near = torch.cat([torch.tensor([30.0]), 1 + torch.arange(9.0) * 2**-23])
        assert_strict_order(near, calibrator(near))


def test_the_seed_decides_the_result():
    x, labels = miscalibrated(300, 4)
    first, again, other = (oc.fit(x, labels, method="oi", seed=seed)(x) for seed in (1, 1, 2))
    assert_same_bits(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("scale", [1e-3, 37])
def test_the_scale_of_the_logits_does_not_matter(scale):
    x, labels = scores_for("auto", 900, 0)
    scaled = oc.fit(x * scale, labels).predict_proba(x * scale)
    assert (scaled - oc.fit(x, labels).predict_proba(x)).abs().mean() < 2e-3


def exact_temperature(x, labels):
    log_slope = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_slope], line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = nn.functional.cross_entropy(x.double().clamp(min=-1e5) * log_slope.exp(), labels)
        value.backward()
        return value

    optimiser.step(loss)
    return math.exp(-log_slope.item())


@pytest.mark.parametrize(
    ("width", "tolerance"), [(128, 1e-5), (129, 2e-3), (1000, 2e-3), (4500, 2e-3)]
)
def test_the_summary_gives_the_temperature_of_whole_rows(width, tolerance):
    x, labels = miscalibrated(200, width)
    x[::2].masked_fill_(
        (torch.rand(100, width) < 0.5) & (torch.arange(width) != labels[::2, None]), -math.inf
    )
    found = oc.fit(x, labels, method="temperature").report.temperature
    assert found == pytest.approx(exact_temperature(x, labels), rel=tolerance)


@pytest.mark.parametrize(("width", "head"), [(300, None), (4096, None), (4097, 16)])
def test_the_held_out_loss_describes_what_is_served(width, head):
    x, labels = miscalibrated(2000, width)
    calibrator = oc.fit(x[:1000], labels[:1000])
    assert calibrator.map.head == head
    assert oc.metrics.nll(calibrator(x[:1000]), labels[:1000]) == pytest.approx(
        calibrator.report.held_out_nll["blend"], rel=0.03
    )
    assert ratio_to_temperature(calibrator, x[1000:], labels[1000:]) < 0.99


def test_diag_returns_the_frozen_form():
    assert isinstance(fitted("diag").map, oc.nn.FrozenDiagonal)


def test_the_papers_protocol_chooses_from_its_grid():
    report = oc.fit(
        *miscalibrated(100, 3), method="diag", protocol="paper", folds=2, guard=False
    ).report
    (width,) = set(report.settings["hidden"])
    assert width in (1, 2, 10, 20, 50, 100, 150)


def test_the_report(capsys):
    report = oc.fit(*miscalibrated(900, 6)).report
    assert capsys.readouterr() == ("", "")
    assert report.gain_interval[0] < report.gain < report.gain_interval[1]
    assert report.gain == pytest.approx(
        report.held_out_nll["temperature"] - report.held_out_nll["blend"], abs=1e-6
    )
    assert sum(report.weights.values()) == pytest.approx(1)
    assert json.loads(report.to_json())["method"] == "blend"
    assert oc.Report.from_json(report.to_json()) == report
    assert "approximate" in str(report)
    assert "CAN CHANGE PREDICTIONS" in str(fitted("vector").report)


@pytest.mark.parametrize("width", [2, 4, 40, 300])
def test_the_report_says_when_class_bias_holds_the_fit_back(width):
    x = (2 + width / 100) * torch.randn(4000, width)
    labels = x.softmax(1).multinomial(1)[:, 0]
    assert "keep_predictions" not in str(oc.fit(x, labels).report)
    biased = x + torch.linspace(0, 6, width)
    kept = oc.fit(biased, labels).report
    (note,) = [n for n in kept.notes if "keep_predictions" in n]
    assert "biased toward some classes" in note and "other proportions" in note
    promised = (1 - int(re.search(r"NLL by (\d+)%", note)[1]) / 100) * kept.metrics["result"]["nll"]
    freed = oc.fit(biased, labels, keep_predictions=False)
    # The figure is that of a bias alone, after the map, so it promises less.
    assert 0.98 < promised / freed.report.metrics["result"]["nll"] < 1.3


@pytest.mark.parametrize("width", [2, 5, 300])
def test_keep_predictions_false_repairs_class_bias(width):
    x = 3 * torch.randn(9000, width)
    labels, biased = x.softmax(1).multinomial(1)[:, 0], 2 * x + 8 * (torch.arange(width) % 2)
    biased[::7, 1:] = torch.where(
        torch.arange(1, width) == labels[::7, None],
        biased[::7, 1:],
        biased[::7, 1:].masked_fill(x[::7, 1:] < -6, -1e9),
    )
    kept, freed = (
        oc.fit(biased[:6000], labels[:6000], keep_predictions=keep) for keep in (True, False)
    )
    best, new, answers = oc.metrics.nll(x[6000:], labels[6000:]), biased[6000:], labels[6000:]
    assert oc.metrics.nll(freed(new), answers) < 1.06 * best < oc.metrics.nll(kept(new), answers)
    assert (kept.report.keeps_order, freed.report.keeps_order) == (True, False)
    assert torch.equal(kept(new).argmax(1), new.argmax(1))
    assert not freed.predict_proba(new)[new < -1e8].any()


@pytest.mark.parametrize("name", ["auto", "vector", "two-columns"])
def test_the_report_grades_the_raw_scores_and_the_temperature(name):
    (x, labels), report = scores_for(name, 900, 0), fitted(name).report
    for row, logits in [("raw", x), ("temperature", x / report.temperature)]:
        expected = {m: getattr(oc.metrics, m)(logits, labels) for m in ("nll", "brier", "ece")}
        assert report.metrics[row] == pytest.approx(expected, rel=1e-3)
    assert report.metrics["result"]["nll"] == pytest.approx(report.held_out_nll["blend"])


class Output(NamedTuple):
    hidden: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda x: {"loss": x.sum(), "logits": x}, None),
        (lambda x: {"out": x, "aux": -x}, None),
        (lambda x: (x, -x), None),
        (lambda x: Output(-x, x), None),
        (lambda x: {"out": -x, "aux": x}, "aux"),
        (lambda x: [-x, x], -1),
        (lambda x: {"a": [x]}, lambda out: out["a"][0]),
    ],
)
def test_batches_finds_the_logits_in_what_a_model_returns(wrap, output):
    model, x = nn.Identity(), torch.randn(5, 3)
    model.forward = wrap
    assert next(oc.batches(model, [(x, None)], output=output))[0] is x
    with pytest.raises(ValueError, match="output is 'scores'"):
        next(oc.batches(model, [(x, None)], output="scores"))


def test_batches_runs_in_eval_mode_and_restores_each_submodule():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Dropout().eval())
    x, labels = torch.randn(5, 3), torch.arange(5) % 4
    logits, given = next(oc.batches(model, [(x, labels)] * 2))
    assert [module.training for module in model] == [True, True, False]
    assert torch.equal(logits, model[0](x)) and given is labels and not logits.requires_grad


def test_batches_pairs_each_position_with_the_next_token():
    class Model(nn.Module):
        def forward(self, input_ids, attention_mask):
            return torch.eye(4)[input_ids]

    batch = {
        "input_ids": torch.tensor([[0, 1, 2, 3, 0]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 0]]),
    }
    ((logits, labels),) = oc.batches(Model(), [batch], next_token=True)
    assert (logits.argmax(-1).tolist(), labels.tolist()) == ([[0, 1, 2, 3]], [[-100, 2, 3, -100]])


@pytest.mark.parametrize(
    ("name", "method", "most"),
    [
        ("cifar10_densenet40", "temperature", 0.225095),
        ("cifar10_densenet40", "diag", 0.2260),
        ("cifar100_resnet50", "diag", 0.920),
        ("cifar100_resnet50", "oi", 0.905),
        ("cifar100_vgg19", "auto", 1.0582),
        ("agnews_gpt2", "auto", 0.975),
        ("news20_probs", "auto", 0.300),
    ],
)
def test_real_classifiers(name, method, most):
    data, kind = real_logits(name), "probs" if "probs" in name else "logits"
    calibrator = oc.fit(
        data[f"val_{kind}"], data["val_labels"], method=method, probabilities=kind == "probs"
    )
    x = data[f"test_{kind}"]
    assert oc.metrics.nll(calibrator(x), data["test_labels"]) <= most
    assert torch.equal(calibrator.predict_proba(x).argmax(1), x.argmax(1))
