"""Inputs that people bring."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import order_calib as oc
from order_calib.fitting.sample import Sample
from tests.samples import DTYPES, assert_same_bits, assert_strict_order, miscalibrated

X, LABELS = miscalibrated(120, 5, seed=0)
TEN = torch.tensor([[2.0, 0]] * 10), torch.tensor([0] * 9 + [1])


class Image(torch.Tensor):
    pass


class Mask(torch.Tensor):
    pass


def quick(*args, **options):
    """The defaults, on rows where they learn more than a temperature."""
    calibrator = oc.fit(*args, **options)
    assert options or calibrator.binary or calibrator.report.method != "temperature"
    return calibrator


@pytest.mark.parametrize("method", ["auto", "temperature", "diag", "matrix"])
def test_ten_rows_give_the_closed_form(method):
    report = oc.fit(*TEN, method=method).report
    assert report.temperature == pytest.approx(2 / math.log(9), rel=1e-7)
    assert report.method == "temperature"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_four_saturated_rows(dtype):
    x = torch.tensor([[20, 0]] * 4, dtype=dtype)
    assert oc.fit(x, [0, 0, 0, 1]).predict_proba(x)[0, 0].item() == pytest.approx(0.75, abs=1e-6)


@pytest.mark.parametrize("method", ["auto", "temperature", "matrix"])
@pytest.mark.parametrize(
    ("x", "labels", "cause"),
    [
        (X, X.argmax(1), "Every row is right"),
        (X, X.argmin(1), "Every row is wrong"),
        (X, X.topk(2).indices[:, 1], "Every row is wrong"),
        (X * 0, LABELS, "constant"),
    ],
)
def test_degenerate_labels_give_a_bounded_result_and_a_warning(x, labels, cause, method):
    with pytest.warns(UserWarning, match=cause):
        calibrator = oc.fit(x, labels, method=method)
    assert 1e-3 < calibrator.report.temperature < 1e4
    assert torch.equal(calibrator.predict_proba(X).argmax(1), X.argmax(1))


@pytest.mark.parametrize(
    "inputs",
    [
        (X.numpy(), LABELS.numpy()),
        (X.numpy().astype(">f8"), LABELS.numpy().astype(np.uint16)),
        (np.broadcast_to(X.numpy()[::-1].copy()[::-1], X.shape), LABELS.to(torch.uint8)),
        (X.tolist(), LABELS.tolist()),
        (X, LABELS[:, None]),
        (X, LABELS.float()),
        (X.view(1, 120, 5), LABELS.view(1, 120)),
        (X.as_subclass(Image), LABELS.as_subclass(Mask)),
        (zip(X.split(7), LABELS.split(7), strict=True),),
        (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, LABELS), 50),),
    ],
)
def test_other_forms_give_the_clean_result(inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(quick(*inputs)(X), quick(X, LABELS)(X))


def test_a_segmentation_batch_is_its_filtered_rows():
    images, labels = X.view(2, 6, 10, 5).movedim(-1, 1).clone(), LABELS.view(2, 6, 10).clone()
    labels[:, 0], images[:, :, 0] = 255, math.nan
    kept = labels.flatten() != 255
    calibrator = quick(images, labels.to(torch.uint8), dim=1, ignore_index=255)
    assert_same_bits(
        calibrator(images).movedim(1, -1).flatten(0, 2)[kept], quick(X[kept], LABELS[kept])(X)[kept]
    )


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_a_row(shape):
    pair, labels = miscalibrated(200, 2)
    z = pair[:, 1] - pair[:, 0]
    calibrator = oc.fit(z.view(shape), labels, keep_predictions=True)
    both = torch.stack([0 * z, z], 1)
    expected = oc.fit(both, labels).predict_proba(both)[:, 1]
    torch.testing.assert_close(calibrator.predict_proba(z.view(shape)), expected.view(shape))
    assert calibrator.predict_proba(torch.tensor([-1e-30, 0, 1e-30])).sub(0.5).sign().tolist() == [
        -1,
        0,
        1,
    ]
    with pytest.raises(ValueError, match="probabilities=True"):
        quick(z.sigmoid(), labels)
    with pytest.raises(ValueError, match="1 classes"):
        calibrator(both)


@pytest.mark.parametrize("method", ["auto", "vector", "matrix"])
def test_a_class_that_no_label_names(method):
    assert quick(X, LABELS.clamp(max=3), method=method).predict_proba(X).gt(0).all()


def changed(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((changed(X, (7, 1), math.nan), changed(LABELS, 9, 5)), {}, "Row 7 holds NaN"),
        ((changed(X, (7, 1), math.inf), LABELS), {}, r"Row 7 holds NaN or \+inf"),
        ((changed(X, (9, 1), math.nan), changed(LABELS, 7, 5)), {}, "Row 7 has the label 5"),
        ((X, changed(LABELS, 3, -1)), {}, "Row 3 has the label -1"),
        ((X, changed(LABELS.float(), 3, 0.5)), {}, "Row 3 has the label 0.5"),
        ((changed(X, (4, LABELS[4]), -math.inf), LABELS), {}, "Row 4 has its label on a masked"),
        (([(X, LABELS), (X, changed(LABELS, 2, 8))],), {}, "Batch 1: Row 2"),
        (([(X, LABELS), (X[:, :3], LABELS % 3)],), {}, r"same width, and there are \[5, 3\]"),
        ((X.softmax(1), LABELS), {}, "probabilities=True"),
        ((X, LABELS), {"probabilities": True}, "Row 0 is not a probability"),
        ((X, LABELS[1:]), {}, r"must be \(120,\), and it is \(119,\)"),
        ((X, torch.eye(5)[LABELS]), {}, "one-hot"),
        ((X, ["a"] * 120), {}, "labels must hold numbers"),
        ((X[:0], LABELS[:0]), {}, "no rows"),
        ((X, LABELS * 0 - 100), {}, "no rows"),
        ((X,), {}, "needs labels"),
        (([X],), {}, "batch 0 is a Tensor"),
        (
            (X, LABELS),
            {"sample_weight": changed(X[:, 0].abs(), 5, -1)},
            "Row 5 has a sample weight",
        ),
        ((changed(X, (4, LABELS[4]), -1e9), LABELS), {}, "Row 4 has its label on a masked"),
        ((X, (X > 0).int()), {}, "multilabel=True"),
        ((X, LABELS), {"multilabel": True}, "a 0 or 1 for each score"),
        ((X, (X > 0) * 2), {"multilabel": True}, "has the label 2"),
        ((X, X > 0), {"multilabel": True, "method": "diag"}, "multilabel applies to"),
        ((X, LABELS), {"method": "matrix", "keep_predictions": True}, "can change predictions"),
        ((X, LABELS), {"method": "oi", "keep_predictions": False}, "always keeps predictions"),
        ((X, LABELS), {"group": LABELS}, "use groups"),
        ((X, LABELS), {"groups": [0, 1]}, "groups needs one entry for each row"),
        (([(X, LABELS), (X, LABELS, None, LABELS)],), {}, "others have none"),
        ((X, LABELS), {"class_names": "abcde"}, "5 different names"),
        ((X, LABELS), {"max_rows": 0}, "max_rows must be"),
        ((X, LABELS), {"method": "best"}, "method must be one of"),
        ((X, LABELS), {"hidden": (5,)}, "hidden applies to"),
        ((torch.randn(2, 4097), [0, 1]), {"method": "matrix"}, "at most 4096 classes"),
    ],
)
def test_errors(inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oc.fit(*inputs, **options)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_probabilities_keep_their_order_and_zeros_gain_mass(dtype):
    p = X.softmax(1).masked_fill(X.amax(1, True) - 4 > X, 0)
    calibrator = quick(p / p.sum(1, True), LABELS, probabilities=True)
    info = torch.finfo(dtype)
    rows = [[0.3, 0.3 * (1 + info.eps), 0.4, 0, 0], [1, info.tiny, info.tiny * info.eps, 1e-30, 0]]
    p = torch.tensor(rows, dtype=dtype)
    assert_strict_order(p, calibrator(p))
    assert calibrator(p).isfinite().all()
    with pytest.raises(ValueError, match="fitted on probabilities"):
        calibrator(X)


def test_whole_weights_act_as_repeats():
    counts = torch.randint(0, 4, (120,))
    weighted = oc.fit(X, LABELS, sample_weight=counts, method="temperature")
    repeated = oc.fit(
        X.repeat_interleave(counts, 0), LABELS.repeat_interleave(counts), method="temperature"
    )
    assert weighted.report.temperature == pytest.approx(repeated.report.temperature)


@pytest.mark.parametrize(
    "options", [{}, {"method": "vector"}, {"method": "oi", "hidden": 4}], ids=str
)
def test_rows_with_no_weight_to_speak_of_do_not_count(options):
    x, labels = miscalibrated(1500, 5)
    noisy, weights = (
        changed(labels, slice(800, None), 0),
        changed(torch.ones(1500), slice(800, None), 1e-6),
    )
    clean, weighted = (
        quick(x[:800], labels[:800], **options),
        quick(x, noisy, sample_weight=weights, **options),
    )
    assert oc.metrics.nll(weighted(x), labels) == pytest.approx(
        oc.metrics.nll(clean(x), labels), rel=0.03
    )


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_state_is_untouched(mode):
    leaf = X.clone().requires_grad_()
    state = torch.get_rng_state()
    with mode():
        x = leaf * 1
        calibrator = quick(x, LABELS.clone())
    assert leaf.grad is None and torch.equal(x, X) and torch.equal(torch.get_rng_state(), state)
    assert_same_bits(calibrator(X), quick(X, LABELS)(X))
    calibrator(leaf).softmax(1)[:, 0].sum().backward()
    assert leaf.grad.isfinite().all() and leaf.grad.any()


EVERY_FAMILY = [{}, {"keep_predictions": False}, {"method": "diag"}, {"method": "op", "hidden": 3}]


def test_fits_in_two_threads_give_what_they_give_alone():
    def results(seed):
        return [oc.fit(X, LABELS, seed=seed, folds=2, guard=False, **o)(X) for o in EVERY_FAMILY]

    alone = [results(seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(results, (1, 2))), alone)


@pytest.mark.parametrize("options", [*EVERY_FAMILY, {"method": "matrix"}], ids=str)
@pytest.mark.parametrize("width", [2, 5, 40])
def test_the_default_type_changes_nothing(options, width):
    x, labels = miscalibrated(120, width)
    expected = oc.fit(x, labels, folds=2, guard=False, **options)(x)
    torch.set_default_dtype(torch.float64)
    try:
        calibrator = oc.fit(x, labels, folds=2, guard=False, **options)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(calibrator(x), expected, atol=1e-3, rtol=1e-3)
    assert {p.dtype for p in calibrator.parameters()} <= {torch.float32}


def test_a_long_stream_is_sampled_fairly_whatever_its_batches():
    x = 2 * torch.randn(20000, 4)
    labels = x.softmax(1).multinomial(1)[:, 0]
    x[10000:] *= 3  # the first rows alone would give a temperature of 1
    whole = oc.fit(x, labels, method="temperature").report
    sampled, streamed = (
        oc.fit(zip(x.split(size), labels.split(size), strict=True), max_rows=3000)
        for size in (20000, 170)
    )
    assert sampled.report.temperature == pytest.approx(whole.temperature, rel=0.1)
    assert sampled.report.rows == 3000 and "3000 of the 20000 rows" in sampled.report.notes[0]
    assert_same_bits(sampled(x), streamed(x))


def test_a_stream_never_holds_much_more_than_its_sample(monkeypatch):
    held, add = [], Sample.add

    def watched(self, *args):
        add(self, *args)
        held.append(sum(len(part.top) for part in self._parts))

    monkeypatch.setattr(Sample, "add", watched)
    oc.fit([(X, LABELS)] * 100, method="temperature", max_rows=500)
    assert 500 < max(held) <= 750


def test_labels_of_one_class_teach_only_a_temperature():
    with pytest.warns(UserWarning, match="Every label is 0"):
        calibrator = oc.fit(torch.randn(400) - 1, torch.zeros(400))
    assert calibrator.predict_proba(torch.tensor([10.0])) > 0.99


@pytest.mark.parametrize("options", [{}, {"keep_predictions": False}], ids=str)
@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("rows", [2, 3, 7, 20])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_handful_of_rows_gives_a_modest_calibrator(rows, width, options):
    (x, labels), (new, answers) = (miscalibrated(n, max(width, 2), n) for n in (rows, 2000))
    x, new = (t.diff() if width == 1 else t for t in (x, new))
    loss = oc.metrics.nll(oc.fit(x, labels, **options)(new), answers)
    assert loss < 1.1 * max(oc.metrics.nll(new, answers), math.log(max(width, 2)))


def test_labels_may_be_the_names_of_classes():
    names = ["ant", "bee", "cat", "dog", "eel"]
    words = [names[label] for label in LABELS]
    assert_same_bits(oc.fit(X, words, class_names=names)(X), oc.fit(X, LABELS)(X))
    with pytest.raises(ValueError, match="'fox' is none of the class_names"):
        oc.fit(X, ["fox", *words[1:]], class_names=names)


def test_the_list_that_a_multilabel_estimator_returns():
    p, labels = X.sigmoid().numpy(), (torch.rand(X.shape) < (X / 3).sigmoid()).numpy()
    by_label = [np.stack([1 - column, column], 1) for column in p.T]
    listed, plain = (oc.fit(s, labels, multilabel=True, probabilities=True) for s in (by_label, p))
    assert_same_bits(listed(by_label), plain(p))


def test_what_a_trainer_predicts():
    utilities = pytest.importorskip("transformers.trainer_utils")

    def predicted(logits, labels):
        return oc.fit(utilities.PredictionOutput(logits, labels, {}))

    x, labels = X.numpy(), LABELS.numpy()
    for logits in (x, (x, -x)):
        assert_same_bits(predicted(logits, labels)(X), oc.fit(X, LABELS)(X))
    x, labels = x.reshape(10, 12, 5), labels.reshape(10, 12)
    assert_same_bits(predicted(x, labels)(X), oc.fit(x, labels)(X))
    with pytest.raises(ValueError, match="each next label"):
        predicted(x, np.roll(x.argmax(-1), 1, 1))
    with pytest.raises(ValueError, match="calibrator attached"):
        predicted(X.log_softmax(1).numpy(), LABELS.numpy())
    for spans in (None, (labels, labels)):
        with pytest.raises(ValueError, match="one array of labels"):
            predicted((x, x), spans)
