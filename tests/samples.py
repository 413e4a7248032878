"""Inputs and oracles that the tests share."""

import copy
import functools
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends

# Both sides of every limit in csrc/cpu/tuning.h, of each vector size and network size, and of the
# saved order's types.
NARROW = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513]
WIDE = [1024, 1025, 2048, 2049, 4096, 4097, 8193, 65536, 65537]
WIDTHS = NARROW + WIDE
# One width for each design.
DESIGNS = [5, 40, 300, 1500, 5000]

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
FORMULAS = [
    {"gate": gate, "activation": activation, "anchor": anchor}
    for gate, activation, anchor in itertools.product(
        ["abs", "square"], [None, "softplus"], ["top", "bottom"]
    )
]

MODULES = {
    "temperature": lambda n, **options: oc.nn.Temperature(**options),
    "diag": lambda n, **options: oc.nn.Diagonal(6, panels=32, **options),
    "oi": lambda n, **options: oc.nn.OrderInvariant(n, 8, **options),
    "op": lambda n, **options: oc.nn.OrderPreserving(n, 8, **options),
    "oi-head": lambda n, **options: oc.nn.OrderInvariant(n, 8, head=4, **options),
    "op-head": lambda n, **options: oc.nn.OrderPreserving(n, 8, head=4, **options),
}


def label(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else str(value)


def last_step(out):
    """The name of the step that made `out`, which torch 2.9 knows only while `out` lives."""
    return out.grad_fn.name()


def rows_for(width):
    """Enough rows for a full tile and a ragged one, where that is cheap."""
    return max(2, min(37, 6000 // width))


def adjacent_floats(shape, dtype):
    """Runs of neighbouring floats around 1, with repeats."""
    return 1 + torch.randint(0, max(2, shape[-1] // 2), shape).to(dtype) * torch.finfo(dtype).eps


def hard_rows(width, dtype):
    """One row of each kind that troubles a sort or a sum."""
    info = torch.finfo(dtype)
    noise = torch.randn(width, dtype=torch.float64)
    some = torch.rand(width) < 0.3
    kinds = [
        noise,
        noise.sort().values,
        noise.sort(descending=True).values,
        torch.full_like(noise, 3.0),
        (noise * 2).round(),
        noise * 0,  # zeros of both signs
        adjacent_floats((width,), dtype).double(),
        noise * 0.01 - 100,
        (noise * 10).softmax(0),
        noise * info.smallest_normal,
        noise.masked_fill(some, -math.inf),
        noise.masked_fill(some, max(-1e9, info.min)),
        noise - 1e4 * some,
    ]
    return torch.stack(kinds).to(dtype)


def two_halves(x, m, *, dim=-1, **formula):
    return oc.cumsum_unsort(*oc.sort(x, dim=dim), m, dim=dim, **formula)


OPS = [oc.order_preserving, two_halves]


def plain_formula(x, m, gate="abs", activation=None, anchor="top"):
    """The paper's formula as anyone would write it, with no care for rounding or masks."""
    y, indices = x.sort(descending=True, stable=True)
    gaps = y[..., :-1] - y[..., 1:]
    slopes = torch.logaddexp(m, torch.zeros_like(m)) if activation else m.relu()
    steps = (gaps * gaps if gate == "square" else gaps) * slopes[..., :-1]
    offset = m[..., -1:].expand(*x.shape[:-1], 1)
    if anchor == "top":
        f = torch.cat([offset, -steps], -1).cumsum(-1)
    else:
        f = torch.cat([steps, offset], -1).flip(-1).cumsum(-1).flip(-1)
    return torch.zeros_like(f).scatter(-1, indices, f)


def with_gradients(function, inputs, grad, **options):
    """The result, then its gradient for each input."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    out = function(*inputs, **options)
    return out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_close_by_row(actual, expected, tolerance):
    """Sums along a row err in proportion to the row's largest entry."""
    scale = expected.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).double().clamp(min=1e-30)
    torch.testing.assert_close(
        actual / scale, expected / scale, rtol=0, atol=tolerance, equal_nan=True
    )


def assert_strict_order(x, f):
    y, indices = x.sort(descending=True, stable=True)
    g = f.gather(-1, indices)
    assert not g.isnan().any()
    assert torch.equal(y[..., :-1] > y[..., 1:], g[..., :-1] > g[..., 1:])
    assert torch.equal(y[..., :-1] == y[..., 1:], g[..., :-1] == g[..., 1:])


def real_logits(name):
    """The arrays of one file of real classifier outputs, which the repository does not hold."""
    path = Path(__file__).resolve().parents[2] / "shared" / "logits" / f"{name}.npz"
    if not path.exists():
        pytest.skip(f"needs real logits in ../shared/logits/{name}.npz")
    with np.load(path) as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays}


def assert_weak_order(x, f):
    y, indices = x.sort(descending=True, stable=True)
    g = f.gather(-1, indices)
    assert not g.isnan().any()
    assert (g[..., :-1] >= g[..., 1:]).all()
    assert (g[..., :-1] == g[..., 1:])[y[..., :-1] == y[..., 1:]].all()
    assert torch.equal(y == y[..., :1], g == g[..., :1])


def shaken(module, size=0.3):
    """The module with random weights, so that it is no longer the identity."""
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return module


def module_gradients(module, x, grad):
    """The result, then its gradient for x and for each parameter."""
    x = x.detach().requires_grad_()
    out = module(x)
    return out.detach(), *torch.autograd.grad(out, [x, *module.parameters()], grad.to(out.dtype))


def assert_follows_reference(module, x, tolerance):
    grad = torch.randn(x.shape)
    actual = module_gradients(module, x, grad)
    with backends.use(backends.REFERENCE):
        expected = module_gradients(module, x, grad)
    for a, e in zip(actual, expected, strict=True):
        half = max(tolerance, 2 * torch.finfo(a.dtype).eps)
        assert_close_by_row(torch.atleast_1d(a).double(), torch.atleast_1d(e).double(), half)


def miscalibrated(rows, width, seed=0):
    """Logits and labels that no temperature can calibrate: the top gap is too wide, by class."""
    generator = torch.Generator().manual_seed(seed)
    truth = 2 * torch.randn(rows, width, generator=generator, device="cpu")
    labels = truth.softmax(1).multinomial(1, generator=generator)[:, 0]
    values, indices = truth.topk(2)
    stretch = (2 + 3 * (indices[:, :1] % 2)) * (values[:, :1] - values[:, 1:])
    return (truth + truth.relu()).scatter_add(1, indices[:, :1], stretch), labels


# Options for oc.fit that between them build every kind of fitted map.
FITS = {
    "auto": {},
    "head": {"head": 3},
    "temperature": {"method": "temperature"},
    "diag": {"method": "diag"},
    "paper-oi": {"method": "oi", "hidden": (4,)},
    "paper-op": {"method": "op", "hidden": (4, 4)},
    "vector": {"method": "vector"},
    "dirichlet": {"method": "dirichlet"},
    "unconstrained": {"method": "unconstrained", "hidden": 4},
    "probabilities": {"probabilities": True, "method": "oi"},
    "freed": {"keep_predictions": False},
    "two-columns": {},
    "multilabel": {"multilabel": True},
}
# Those that map a score, and not a row.
LONE_FITS = ("two-columns", "multilabel")


def scores_for(name, rows, seed):
    logits, labels = miscalibrated(rows, 2 if name == "two-columns" else 6, seed)
    if name == "freed":
        return logits + torch.arange(6.0, device="cpu"), labels
    if name == "multilabel":
        return logits, labels[:, None] == torch.arange(6, device="cpu")
    return (logits.softmax(1) if name == "probabilities" else logits), labels


@functools.cache
def _fitted(name):
    return oc.fit(*scores_for(name, 900, 0), folds=2, guard=False, **FITS[name])


def fitted(name):
    """A calibrator for the rows of `scores_for`."""
    return copy.deepcopy(_fitted(name))
