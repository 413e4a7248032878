import pytest
import torch

import order_calib as oc

X = torch.zeros(32, 10)
INDICES = torch.zeros(32, 10, dtype=torch.int64)


@pytest.mark.parametrize("ops", [oc, oc.reference], ids=["ops", "reference"])
class TestBadArguments:
    @pytest.mark.parametrize(
        ("x", "m", "options", "error", "message"),
        [
            (
                X,
                X[:, :9],
                {},
                ValueError,
                r"each class along dim: x is \(32, 10\) and m is \(32, 9\)",
            ),
            (X, X[:, :1], {}, ValueError, "append a zero"),
            (X, X[:3], {}, ValueError, r"size 1: x is \(32, 10\) and m is \(3, 10\)"),
            (X[:1], X, {}, ValueError, "size 1"),
            (X, X[None], {}, ValueError, "one axis or as many as x"),
            (X, X[0, 0], {}, ValueError, "one axis or as many as x"),
            (X.long(), X, {}, TypeError, "x must be float32.*torch.int64"),
            (X, X.bool(), {}, TypeError, "m must be float32.*torch.bool"),
            (X.cfloat(), X, {}, TypeError, "torch.complex64"),
            (X.numpy(), X, {}, TypeError, "torch.Tensor.*ndarray"),
            (X, 1.0, {}, TypeError, "m must be a torch.Tensor.*float"),
            (X.to_sparse(), X, {}, TypeError, "dense.*sparse"),
            (X, X.to("meta"), {}, ValueError, "x is on cpu and m is on meta"),
            (X, X, {"dim": 2}, ValueError, r"x is \(32, 10\) and dim is 2"),
            (X, X, {"dim": 1.0}, TypeError, "dim must be an int.*1.0"),
            (X[0, 0], X[0, 0], {}, ValueError, r"x is \(\)"),
            (X[:, :0], X[:, :0], {}, ValueError, "from 1 to 16777216 classes"),
            (
                X[0, :1].expand(2**24 + 1),
                X,
                {},
                ValueError,
                r"16777216 classes: x is \(16777217,\)",
            ),
            (X, X, {"gate": "cube"}, ValueError, "'abs', 'square'.*'cube'"),
            (X, X, {"activation": "relu"}, ValueError, "None, 'softplus'.*'relu'"),
            (X, X, {"anchor": None}, ValueError, "'top', 'bottom'.*None"),
        ],
    )
    def test_order_preserving(self, ops, x, m, options, error, message):
        with pytest.raises(error, match=message):
            ops.order_preserving(x, m, **options)

    @pytest.mark.parametrize(
        ("indices", "error", "message"),
        [
            (INDICES.int(), TypeError, "int64.*torch.int32"),
            (INDICES[:1], ValueError, r"values is \(32, 10\) and indices is \(1, 10\)"),
            (INDICES.to("meta"), ValueError, "indices is on meta"),
            (None, TypeError, "NoneType"),
        ],
    )
    def test_cumsum_unsort(self, ops, indices, error, message):
        with pytest.raises(error, match=message):
            ops.cumsum_unsort(X, indices, X)

    def test_sort(self, ops):
        with pytest.raises(TypeError, match="torch.int64"):
            ops.sort(INDICES)


def test_a_tensor_whose_storage_was_freed(native):
    x = torch.zeros(4, 10)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        oc.sort(x)
