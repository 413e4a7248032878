"""The kernels of the default calibrator, against its reference."""

import math
from unittest import mock

import pytest
import torch

import order_calib as oc
from order_calib.maps.class_stage import ClassStage
from order_calib.maps.curves import Curves
from order_calib.maps.ensemble import Ensemble
from order_calib.maps.proportions import Proportions
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference import curve
from order_calib.reference.rank_slopes import Sizes, Weights
from order_calib.runtime import backends
from tests.samples import (
    DTYPES,
    assert_close_by_row,
    assert_same_bits,
    assert_strict_order,
    assert_weak_order,
    hard_rows,
    rows_for,
    shaken,
    with_gradients,
)

# Both sides of each design's limit, without a head and with one.
SHAPES = [(n, None) for n in (2, 3, 5, 10, 16, 17, 100, 128, 129, 257, 1000, 2049, 4096)]
SHAPES += [(5, 1), (5, 4), (40, 17), (5000, 16), (4097, 300), (20011, 1024)]


def random_map(width, head=None, by_class=True, shape=(0, 1, 0)):
    """`shape` is the reach, the leak and the bend."""
    last = (head or width) - 1
    ranks = torch.cat(
        [torch.arange(min(last, 7)), torch.linspace(min(last, 7), last, 5).long()]
    ).unique()
    ranks = torch.cat([ranks, ranks[-1:]]) if head else ranks[: -1 if width > 20 else None]
    sizes = Sizes(len(ranks) - 1, 6, 3, min(4, last, len(ranks) - 1))
    module = RankSlopes(width, head, sizes, by_class).requires_grad_(False)
    module.knots.copy_(torch.cat([ranks, torch.randint(len(ranks), (3,)).repeat_interleave(2)]))
    weights = Weights.unpack(module.weights.normal_(0, 0.3), sizes)
    for edges in (weights.row_edges, weights.gap_edges):
        edges.copy_((3 * torch.rand_like(edges)).sort().values)
    module.weights[1:4] = torch.tensor(shape)
    if by_class:
        module.class_weights.normal_(0, 0.3)
    return module


def calibrator(width, head=None, probabilities=False, dim=-1, doublings=0, **options):
    return oc.Calibrator(
        random_map(width, head, **options),
        width,
        dim,
        False,
        probabilities,
        mask_doublings=doublings,
    )


def assert_follows_the_reference(module, x):
    with backends.use(backends.REFERENCE):
        logits, probabilities = module(x), module.predict_proba(x)
    tolerance = 1e-10 if x.dtype == torch.float64 else 3e-5
    # Masks are far larger than the rest, and must not hide their errors.
    for part in (logits > -6e4, ~(logits > -6e4)):
        scale = torch.ones_like(logits[..., :1])
        assert_close_by_row(
            *(torch.cat([torch.where(part, t, 0), scale], -1) for t in (module(x), logits)),
            tolerance,
        )
    torch.testing.assert_close(
        module.predict_proba(x), probabilities, atol=tolerance, rtol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("width", "head"), SHAPES)
def test_rows_follow_the_reference(native, width, head, probabilities):
    x = 3 * torch.randn(rows_for(width), width)
    x[0] = x[0].round()
    x[1, torch.rand(width) < 0.6] = -1e9
    assert_follows_the_reference(
        calibrator(width, head, probabilities), x.softmax(1) if probabilities else x
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{"by_class": False}, {"shape": (0, 1, 0.7)}, {"shape": (2, 0.01, 0)}], ids=str
)
@pytest.mark.parametrize(("width", "head"), [(6, None), (40, None), (300, None), (300, 8)])
def test_every_type_and_shape_of_map(native, width, head, options, dtype):
    assert_follows_the_reference(
        calibrator(width, head, **options), (3 * torch.randn(19, width)).to(dtype)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("width", "head"), [(6, None), (40, None), (300, None), (1500, None), (300, 8)]
)
def test_order_and_predictions_on_hard_rows(backend, width, head, dtype):
    x = hard_rows(width, dtype)
    module, masked = calibrator(width, head), x <= -65504
    f = module(x)
    (assert_weak_order if head else assert_strict_order)(
        x.masked_fill(masked, -65504), f.masked_fill(masked, -1e30)
    )
    p = module.predict_proba(x)
    assert torch.equal(p == p.amax(1, True), x == x.amax(1, True)) and not p[masked].any()
    assert torch.equal(f.isfinite(), x.isfinite())


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("width", "head"), [(6, None), (40, None), (300, None), (300, 8)])
def test_probabilities_keep_their_order(backend, width, head, dtype):
    p = hard_rows(width, dtype)[:10].abs()
    p = torch.cat([p / 128, (60 * torch.randn(2, width, dtype=dtype)).softmax(1)])
    (assert_weak_order if head else assert_strict_order)(p, calibrator(width, head, True)(p))


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("width", "head"), [(6, None), (40, None), (300, None), (300, 8)])
def test_spoiled_rows_and_rows_of_masks(native, width, head, probabilities):
    x = torch.rand(9, width)
    x[0, 1], x[1, 2], x[2, -1], x[3, 0] = math.nan, math.inf, -0.5, -math.inf
    x[4], x[5], x[6, 1:], x[7, 2:] = -math.inf, -1e9, -1e9, -math.inf
    assert_follows_the_reference(calibrator(width, head, probabilities), x)


@pytest.mark.parametrize(("width", "head"), [(6, None), (300, None), (300, 8)])
def test_a_lower_mask_level(native, width, head):
    x, module = 1e6 * torch.randn(5, width) - 1e7, calibrator(width, head, doublings=12)
    module.map.weights[0] = math.log(2e-6)
    x[0, ::2] = -1e9
    assert_follows_the_reference(module, x)
    assert torch.equal(module.predict_proba(x) == 0, x == -1e9)


@pytest.mark.parametrize(
    ("width", "head"), [(5, None), (21, None), (300, None), (1100, None), (21, 4)]
)
def test_classes_on_any_axis_with_any_strides(native, width, head):
    module, x = calibrator(width, head), torch.randn(2, 19, 2, width)[:, :, 0]
    expected = module.predict_proba(x)
    module.dim = 1
    torch.testing.assert_close(module.predict_proba(x.movedim(-1, 1)), expected.movedim(-1, 1))
    assert module(x.movedim(-1, 1)[:0]).shape == (0, width, 19)


@pytest.mark.parametrize(("width", "head"), [(10, None), (100, None), (300, None), (5000, 16)])
def test_a_row_has_the_same_bits_in_any_batch(native, width, head):
    module, x = calibrator(width, head), torch.randn(35 if width < 500 else 3, width)
    assert_same_bits(
        module.predict_proba(x)[[0, -1]], torch.stack([module.predict_proba(x[i]) for i in (0, -1)])
    )


def test_a_write_to_a_parameter_is_served_at_once(native):
    module, x = calibrator(6), torch.randn(3, 6)
    before = module(x)
    module.map.class_weights.data[:, :3] += 1
    assert not torch.allclose(module(x), before)
    assert_follows_the_reference(module, x)
    module.map.knots.data.random_(-5, 5000)
    assert_strict_order(x, module(x))
    module.map.weights.data = module.map.weights.data[:-1]
    with pytest.raises(ValueError, match="no longer have the shapes"):
        module(x)


def shifted(module, choices, classes):
    module.proportions = Proportions(choices, classes, adapted=True)
    module.proportions.shift.normal_()
    return module


def corrected(module, kind):
    if kind in ("vector", "matrix", "both"):
        first = module.map
        module.map = ClassStage(first, full=kind != "vector").requires_grad_(False)
        for name in ("bias", "diagonal", "mixing")[: 2 + module.map.full]:
            getattr(module.map, name).normal_(0, 0.3 if name == "bias" else 0.05)
        module.map.log_softness.fill_(-5)
    return shifted(module, 1, module.num_classes) if kind in ("shift", "both") else module


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("kind", ["vector", "matrix", "shift", "both"])
@pytest.mark.parametrize(
    ("width", "head"), [(3, None), (21, None), (128, None), (129, None), (257, None), (40, 8)]
)
def test_a_correction_follows_the_reference(native, width, head, kind, dtype):
    x = 3 * torch.randn(19, width, dtype=dtype)
    x[1, 1:], x[2, ::2], x[3], x[4, 0], x[5] = -1e9, -math.inf, -1e9, math.nan, -math.inf
    x[1, 1 : head or 1] = 0  # a mask at a head's edge sinks further in the kernel
    module = corrected(calibrator(width, head), kind)
    assert_follows_the_reference(module, x)
    expected, module.dim = module.predict_proba(x), 1
    torch.testing.assert_close(module.predict_proba(x.T[None])[0].T, expected, equal_nan=True)


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("given", ["logits", "probabilities", "corrected", "softmax"])
@pytest.mark.parametrize("shape", [(0, 1, 0), (0, 1, 0.7), (2, 0.01, 0.3)], ids=str)
@pytest.mark.parametrize("width", [3, 21, 129])
def test_the_gradient_of_the_scores_follows_the_reference(native, width, shape, given, dim):
    x = 3 * torch.randn(1, 19, width, dtype=torch.float64)
    if given == "probabilities":
        x = x.softmax(-1)
    else:
        x[0, 1, 1:], x[0, 2, ::2], x[0, 3, 1] = -1e9, -math.inf, x[0, 3, 0]
        x[0, 4, 0] = math.nan if given == "logits" else 0
    module = calibrator(width, None, given == "probabilities", dim, shape=shape).double()
    module = corrected(module, "both") if given == "corrected" else module
    x = x.movedim(-1, dim)
    serve, grad = module.predict_proba if given == "softmax" else module, torch.randn_like(x)
    with backends.use(backends.REFERENCE):
        expected = with_gradients(serve, [x], grad)[1]
    torch.testing.assert_close(with_gradients(serve, [x], grad)[1], expected, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_in_the_usual_types(native, dtype):
    module, x, grad = calibrator(10), 3 * torch.randn(40, 10).to(dtype), torch.randn(40, 10)
    with backends.use(backends.REFERENCE):
        expected = with_gradients(module, [x], grad)[1]
    assert_close_by_row(with_gradients(module, [x], grad)[1], expected, 40 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("kind", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
@pytest.mark.parametrize(("width", "hidden"), [(2, (3,)), (10, (50, 50)), (256, (9, 64, 5))])
def test_the_papers_networks_follow_the_reference(native, width, hidden, kind, dtype):
    members = [shaken(kind(width, hidden), 0.1) for _ in range(3)]
    mean = Ensemble(width, -1, None, members, 4.0, 0.8).requires_grad_(False)
    mean.log_slope.fill_(-0.3), mean.centre.fill_(1.5)
    module, x = oc.Calibrator(mean, width, -1, False, False), 3 * torch.randn(70, width)
    x[0], x[1, 1:], x[2, ::2], x[3, 0] = x[0].round(), -6.6e4, -math.inf, math.nan
    assert_follows_the_reference(module, x.to(dtype))
    # A hook makes the members take turns.
    batched = with_gradients(module, [x.to(dtype)[4:]], x[4:])
    with members[0].net.register_forward_hook(lambda *_: None):
        in_turns = with_gradients(module, [x.to(dtype)[4:]], x[4:])
    assert_close_by_row(batched[0], in_turns[0], 3e-5)
    # A unit may round to the other side of ReLU's kink in some row.
    errors = (batched[1] - in_turns[1]).double().norm(dim=1) / in_turns[1].double().norm(dim=1)
    assert errors.median() < 1e-3
    near = hard_rows(width, dtype)[:10]
    assert_strict_order(near, module(near))


def curves(labels, knots, probabilities=False, dim=-1):
    module = Curves(labels, knots).requires_grad_(False)
    module.knots.copy_((4 * torch.randn(knots)).sort().values)
    module.log_slopes.normal_(0, 2), module.offsets.normal_()
    module.offsets[0] = 0
    return oc.Calibrator(module, labels, dim, False, probabilities, multilabel=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("shape", "knots"), [((300, 1), 0), ((1, 70), 127), ((2, 3, 150), 20)])
def test_scores_follow_the_reference(native, shape, knots, probabilities, dtype):
    z = torch.rand(shape) if probabilities else 5 * torch.randn(shape)
    z.view(-1)[:8] = torch.tensor([0, 1, -1, 1e-30, -1e9, -math.inf, math.inf, math.nan])
    module, z = curves(shape[1], knots, probabilities, 1), z.to(dtype)
    with backends.use(backends.REFERENCE):
        expected = module(z), module.predict_proba(z)
    tolerance = 1e-10 if dtype == torch.float64 else 5e-5
    torch.testing.assert_close(
        (module(z), module.predict_proba(z)),
        expected,
        atol=tolerance,
        rtol=tolerance,
        equal_nan=True,
    )


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_curve_never_falls_between_neighbouring_floats(backend, probabilities):
    module = curves(1, 12, probabilities)
    centres = (
        torch.cat([2.0 ** -torch.arange(1.0, 120), torch.rand(20)])
        if probabilities
        else module.map.knots
    )
    z = (centres.view(torch.int32)[:, None] + torch.arange(-20, 20, dtype=torch.int32)).view(
        torch.float32
    )
    z = z.flatten().sort().values
    out = module(z)
    assert (out.diff() >= 0).all() and torch.equal(out.sign(), (z - 0.5 * probabilities).sign())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("shape", [(300, 2), (3, 2, 90)])
def test_two_columns_follow_the_reference(native, shape, probabilities, adapted, dtype):
    x = 4 * torch.randn(shape)
    x = x.softmax(1) if probabilities else x
    rows = [[0, 1], [1, 1], [-1e9, 0], [0, -math.inf], [-1e9, -1e8], [math.inf, 0], [0, math.nan]]
    x.movedim(1, -1)[(0,) * (x.ndim - 2)][:7] = torch.tensor(rows)
    module = oc.Calibrator(curves(1, 9).map, 2, 1, False, probabilities)
    module, x = shifted(module, 1, 2) if adapted else module, x.to(dtype)
    with backends.use(backends.REFERENCE):
        expected = module(x), module.predict_proba(x)
    found, tolerance = (module(x), module.predict_proba(x)), 1e-10 if x.itemsize == 8 else 5e-5
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("columns", "labels"), [(1, 1), (2, 1), (2, 2), (300, 300)])
def test_the_gradient_through_curves(native, columns, labels, probabilities, dtype):
    x = torch.rand(12, columns, 3) if probabilities else 5 * torch.randn(12, columns, 3)
    fitted = curves(labels, 9).map
    hard = [0, 1, fitted.knots[4], -1e9, -math.inf, math.inf, math.nan]
    x[: len(hard), 0, 0] = torch.tensor(hard)
    x[7, :, 0] = x[7, 0, 0]
    module = oc.Calibrator(fitted, columns, 1, False, probabilities, multilabel=columns == labels)
    x, grad = x.to(dtype), torch.randn(x.shape)
    with backends.use(backends.REFERENCE):
        expected = with_gradients(module, [x], grad)[1]
    with mock.patch.object(curve, "curve", side_effect=AssertionError("the reference ran")):
        found = with_gradients(module, [x], grad)[1]
    tolerance = max(
        1e-10,
        100 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps,
        2 * torch.finfo(dtype).eps,
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_each_label_takes_its_own_shift(backend):
    module, z = curves(3, 4), torch.randn(5, 3)
    before, shift = module(z), shifted(module, 3, 2).proportions.shift
    torch.testing.assert_close(module(z), before + shift[:, 1] - shift[:, 0])
