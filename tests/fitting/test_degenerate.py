"""Small and degenerate inputs, drawn at random and crossed with the keywords.

A fit gives a finite calibrator that keeps what it says it keeps, or an error that names the cause.
"""

import json
import math
import random
import warnings

import pytest
import torch

import order_calib as oc
from order_calib.fitting.methods import linear, networks
from tests.samples import assert_weak_order

SCORES = {
    "normal": lambda x: x,
    "constant": lambda x: 0 * x - 2,
    "one row repeated": lambda x: x[:1].expand_as(x),
    "few values": lambda x: x.round(),
    "one-hot": lambda x: 10.0 * (x == x.amax(1, True)),
    "tiny": lambda x: 1e-20 * x,
    "denormal": lambda x: 1e-42 * x,
    "huge": lambda x: 1e30 * x,
    "the largest floats": lambda x: 3e38 * x.tanh(),
    "beyond float32": lambda x: 1e100 * x.double().abs(),
    "half": lambda x: (1e3 * x).half(),
    "tiny leads": lambda x: (x - x.topk(2).values[:, 1:]).clamp(max=1e-40),
    "far from 0": lambda x: x + 1e6,
    "heavy tails": lambda x: -(4 * x).exp(),
    "one wild row": lambda x: torch.cat([1e4 * x[:1], x[1:]]),
    "masks": lambda x: x.masked_fill((x < -1) & (x < x.amax(1, True)), -math.inf),
    "only the top unmasked": lambda x: x.masked_fill(x < x.amax(1, True), -1e9),
}
LABELS = {
    "drawn": lambda x: (x.double().softmax(1) + 1e-300).multinomial(1)[:, 0],
    "random": lambda x: torch.randint(x.shape[1], x.shape[:1]),
    "right": lambda x: x.argmax(1),
    "wrong": lambda x: x.argmin(1),
    "one class": lambda x: torch.zeros(len(x), dtype=torch.long),
    "one wrong": lambda x: torch.cat([x[:1].argmin(1), x[1:].argmax(1)]),
}
METHODS = [
    *[{}] * 4,
    {"keep_predictions": False},
    {"keep_predictions": True},
    {"head": 1},
    {"guard": False},
    {"method": "op", "guard": False},
    {"method": "temperature"},
    {"method": "diag"},
    {"method": "vector"},
    {"method": "dirichlet", "guard": False},
    {"method": "oi", "hidden": 2, "guard": False},
    {"method": "unconstrained", "hidden": 2},
]
ROW_KEYWORDS = {
    "none": lambda n: {},
    "pairs": lambda n: {"groups": torch.arange(n) // 2},
    "one group": lambda n: {"groups": torch.zeros(n)},
    "uneven weights": lambda n: {"sample_weight": (10 * torch.randn(n).double()).exp()},
    "extreme weights": lambda n: {"sample_weight": 10 ** (80 * torch.randn(n).double().tanh())},
    "some weights 0": lambda n: {"sample_weight": torch.arange(n) % 2 == 0},
    "a sample": lambda n: {"max_rows": n // 2 + 1},
    "many folds": lambda n: {"folds": 20},
}


def drawn_case(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    rows, width = pick([1, 2, 3, 5, 12, 30, 60]), pick([2, 3, 5, 40, 150])
    kinds = [pick(list(table)) for table in (SCORES, LABELS, ROW_KEYWORDS)]
    form = pick(["rows", "rows", "probabilities", "one score", "multilabel", "first axis"])
    x = SCORES[kinds[0]](2 * torch.randn(rows, 2 if form == "one score" else width))
    labels = LABELS[kinds[1]](x)
    keywords = {"probabilities": False, **pick(METHODS), **ROW_KEYWORDS[kinds[2]](rows)}
    if form == "probabilities":
        x, keywords["probabilities"] = x.double().softmax(1), True
    elif form == "one score":
        x = x.diff()[:, 0].nan_to_num(neginf=-math.inf)
    elif form == "multilabel" and not keywords.keys() & {"method", "head"}:
        labels, keywords["multilabel"] = torch.eye(width)[labels], True
    elif form == "first axis" and kinds[2] == "none":
        x, labels = x[:, None].expand(-1, 3, -1), labels[:, None].expand(-1, 3)
    return x, labels, keywords, f"{rows} x {width}, {form}, {kinds}, {keywords}"


def has_a_label_on_a_mask(x, labels, keywords):
    if keywords.get("multilabel"):
        return bool((x[labels == 1] <= -65504).any())
    rows = torch.stack([0 * labels, x], 1) if x.ndim == 1 else x
    return bool((rows.gather(-1, labels[..., None]) <= -65504).any())


def check(seed):
    x, labels, keywords, case = drawn_case(seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            calibrator = oc.fit(x, labels, **keywords)
    except ValueError as error:
        assert "masked logit" in str(error) and has_a_label_on_a_mask(x, labels, keywords), case
        return
    json.dumps(calibrator.report.to_dict(), allow_nan=False)
    assert all(t.isfinite().all() for t in calibrator.state_dict().values()), case
    p = calibrator.predict_proba(x)
    assert ((p >= 0) & (p <= 1)).all(), case
    if calibrator.multilabel or (calibrator.binary and "method" not in keywords):
        assert_weak_ranking(x, p)
    elif calibrator.report.keeps_order and not calibrator.binary:
        masked = x <= calibrator.mask_level
        assert_weak_order(*(t.masked_fill(masked, -math.inf) for t in (x, calibrator(x))))


def assert_weak_ranking(x, p):
    assert (p.gather(0, x.argsort(0)).diff(dim=0) >= 0).all()


@pytest.mark.quick(first=[0, 100, 200])
@pytest.mark.parametrize("first", range(0, 3000, 100))
def test_a_fit_is_finite_and_keeps_its_order_or_names_the_cause(first, monkeypatch):
    monkeypatch.setattr(networks, "_EPOCHS", 2)
    monkeypatch.setattr(linear, "_STEPS", 5)
    for seed in range(first, first + 100):
        check(seed)
