"""Strides, axes, broadcasts, batches and threads."""

import concurrent.futures

import pytest
import torch

import order_calib as oc
from tests.samples import (
    DESIGNS,
    OPS,
    assert_close_by_row,
    assert_same_bits,
    plain_formula,
    with_gradients,
)

LAYOUTS = {
    "contiguous": lambda t: t,
    "reversed axes": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "padded with NaN": lambda t: torch.nn.functional.pad(t, (1, 2), value=torch.nan)[..., 1:-2],
    "expanded": lambda t: t[:1].expand_as(t),
}


def along(dim):
    def formula(x, m):
        return plain_formula(x.movedim(dim, -1), m.movedim(dim, -1)).movedim(-1, dim)

    return formula


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_any_strides_and_dim(backend, dim, layout, op):
    x, m, grad = (LAYOUTS[layout](t) for t in torch.randn(3, 2, 7, 3, 13))
    actual = with_gradients(op, [x, m], grad, dim=dim)
    assert actual[0].is_contiguous()
    torch.testing.assert_close(actual, with_gradients(along(dim), [x, m], grad))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [21, 150, 1024, 1025, 4100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_segmentation_layout(backend, dtype, width, op):
    x, m, grad = torch.randn(3, 2, width, 19 if width < 2000 else 2, dtype=dtype)
    actual = with_gradients(op, [x, m], grad, dim=1)
    for a, e in zip(actual, with_gradients(along(1), [x, m], grad), strict=True):
        assert_close_by_row(a.mT, e.mT, 1e-3 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(5,), (1, 5, 1, 1), (3, 5, 1, 1), (1, 5, 2, 4), (3, 5, 1, 4)])
def test_m_broadcasts(backend, shape, op):
    x, grad = torch.randn(2, 3, 5, 2, 4)
    m = torch.randn(*shape, 2)[..., 0]
    expected = with_gradients(
        lambda x, m: along(1)(x, m.view(1, 5, 1, 1) if m.ndim == 1 else m), [x, m], grad
    )
    torch.testing.assert_close(with_gradients(op, [x, m], grad, dim=1), expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("shape", "dim"), [((0, 5), 1), ((2, 5, 0), 1), ((5, 0), 0)])
def test_an_empty_batch(backend, shape, dim, op):
    x = torch.zeros(shape)
    out, grad_x, grad_m = with_gradients(op, [x, torch.ones(5)], x, dim=dim)
    assert out.shape == grad_x.shape == shape
    assert grad_m.tolist() == [0] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("width", DESIGNS)
def test_a_rows_bits_depend_on_no_batch_or_thread_count(native, threads, width, dim, dtype):
    rows = 30000 // width
    tensors = torch.randn(3, rows, width, dtype=dtype)

    def run(chosen):
        x, m, grad = (t[chosen].movedim(1, dim).contiguous() for t in tensors)
        results = with_gradients(oc.order_preserving, [x, m], grad, dim=dim, activation="softplus")
        return [t.movedim(dim, 1) for t in results]

    threads(1)
    expected = run(slice(None))
    threads(3)
    for chosen in [slice(None), slice(1, 2), slice(3, None)]:
        assert_same_bits(run(chosen), [t[chosen] for t in expected])


def test_calls_from_several_python_threads(native):
    batches = [torch.randn(3, 40, width) for width in (10, 100, 300, 10)]

    def run(batch):
        return with_gradients(oc.order_preserving, batch[:2], batch[2])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(run, batches * 3)), list(map(run, batches)) * 3)
