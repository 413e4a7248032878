"""The table lookup, through the modules that build tables."""

import math

import pytest
import torch

import order_calib as oc
from order_calib.ops.lookup import lookup
from order_calib.runtime import backends
from tests.samples import (
    DTYPES,
    assert_follows_reference,
    assert_same_bits,
    assert_weak_order,
    hard_rows,
    module_gradients,
    shaken,
)


def tripled(seed, **options):
    torch.manual_seed(seed)
    module = oc.nn.Diagonal(**options)
    module.integrand.net[-1].reset_parameters()
    for parameter in module.parameters():
        parameter.data *= 3
    return module


def neighbours(centres, reach):
    """The floats within `reach` steps of each centre, in order."""
    below = above = centres
    columns = [centres]
    for _ in range(reach):
        below, above = below.nextafter(below - math.inf), above.nextafter(above + math.inf)
        columns = [below, *columns, above]
    return torch.stack(columns, 1).flatten()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_diagonal_never_falls(backend, seed, dtype):
    edges = torch.arange(-33 * 32, 33 * 32 + 1, dtype=dtype) / 32
    far = torch.tensor([-65000, -1e3, 1e3, 1e9, 1e30], dtype=dtype)
    x = torch.cat(
        [neighbours(torch.cat([edges, far]), 4), torch.linspace(-40, 40, 50001, dtype=dtype)]
    )
    f = tripled(seed).freeze()(x.sort().values[:, None])
    assert f.isfinite().all()
    assert (f[1:] >= f[:-1]).all()


def test_no_inversion_where_a_wide_panel_makes_logits_underflow(backend):
    module = tripled(0, bounds=(-4000, 4000), panels=8).freeze()
    x = torch.tensor([-1e-30, -1e-38, -1e-42, -1e-45, 0, 1e-45])[:, None]
    assert (module(x).diff(dim=0) >= 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 2, 17, 1500])
def test_weak_order(backend, width, dtype):
    x = hard_rows(width, dtype)
    for module in [
        tripled(1, panels=64),
        oc.nn.Temperature(temperature=1e5),
        oc.nn.Temperature(temperature=0.3),
    ]:
        f = module(x)
        assert_weak_order(x, f)
        assert torch.equal(f == -math.inf, x == -math.inf)
        assert torch.equal(f.softmax(-1).argmax(-1), x.argmax(-1))


@pytest.mark.parametrize("seed", range(4))
def test_panels_are_closer_to_the_integral_than_moving_nodes(backend, seed):
    module, x = tripled(seed), torch.linspace(-30, 30, 101)

    def g(t):
        return module.integrand(t / 8)

    truth = oc.integrate(g, x.double(), steps=4096)
    assert (module(x) - truth).abs().max() <= (oc.integrate(g, x) - truth).abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 5), 1), ((700, 3), 1), ((2, 2100), 1), ((3, 4, 301), 1), ((5, 1030), 0)]
)
def test_follows_the_reference(native, shape, dim, dtype):
    x = 3 * torch.randn(shape)
    x.view(-1)[::7], x.view(-1)[3::11] = -math.inf, -65504
    module = shaken(oc.nn.Diagonal(4, dim=dim, bounds=(-4, 4), panels=16, activation="tanh"))
    assert_follows_reference(module, x.to(dtype), 1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("log_temperature", [0, -0.7, 79, 81])
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 5), 1), ((700, 3), 1), ((2, 2100), 1), ((3, 4, 301), 1), ((5, 1030), 0)]
)
def test_a_temperature_follows_the_reference(native, shape, dim, log_temperature, dtype):
    x = 3 * torch.randn(shape)
    x.view(-1)[::7], x.view(-1)[3::11] = -math.inf, -65504
    module = oc.nn.Temperature(dim=dim, temperature=math.exp(log_temperature))
    # With one sign in all its terms, the parameter's gradient has no cancellation.
    actual = module_gradients(module, x.to(dtype), x.sign())
    with backends.use(backends.REFERENCE):
        expected = module_gradients(module, x.to(dtype), x.sign())
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=max(1e-5, 2 * torch.finfo(a.dtype).eps), atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("hidden", [(3,), (10, 10), (65, 9), (5, 5, 5)], ids=str)
@pytest.mark.parametrize(
    ("bounds", "panels"),
    [((-4, 4), 1), ((-3, 9), 100), ((2, 7), 300), ((-9, -1), 300), ((-32, 32), 2048)],
    ids=str,
)
def test_the_table_follows_the_reference(native, bounds, panels, hidden, dtype):
    module = oc.nn.Diagonal(hidden, bounds=bounds, panels=panels, slope=0.7, activation="tanh")
    x = torch.linspace(bounds[0] - 1, bounds[1] + 1, 5000)[:, None]
    # With these, the panels past the batch have no gradient.
    for logits in (x, x[2000:3000]):
        grad = torch.rand(logits.shape)
        with backends.use(backends.REFERENCE):
            expected = module_gradients(shaken(module, 0.1).double(), logits.double(), grad)
        actual = module_gradients(module.to(dtype), logits.to(dtype), grad)
        assert (actual[0].diff(dim=0) >= 0).all()
        for a, e in zip(actual, expected, strict=True):
            assert (a - e).abs().max() < 1000 * torch.finfo(dtype).eps * max(1, e.abs().max())


def test_derivatives(backend):
    module = shaken(oc.nn.Diagonal(3, bounds=(-1, 1), panels=4)).double()
    table = module.freeze().table.requires_grad_()
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)

    def function(x, table):
        return lookup(x, table, 1, module.first_knot, module.exponent)

    assert torch.autograd.gradcheck(function, (x, table), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, table))


def test_the_tables_gradient_repeats(native, threads):
    threads(3)
    module, (x, grad) = tripled(0, panels=64), 5 * torch.randn(2, 1000, 100)
    assert_same_bits(module_gradients(module, x, grad), module_gradients(module, x, grad))


def test_a_frozen_diagonal_gives_the_same_bits_and_continues_with_its_slope(backend):
    module, x = tripled(2, slope=0.5), torch.tensor([-50.0, -40, 0.3, 40, 50])
    frozen = module.freeze()
    assert not list(frozen.parameters())
    assert_same_bits(frozen(x), module(x).detach())
    assert frozen(x).diff()[[0, 3]].tolist() == pytest.approx([5, 5], abs=1e-3)


def test_a_write_through_data_is_seen(backend):
    module, x = oc.nn.Diagonal(panels=64), torch.tensor([1.0, 2])
    module(x)
    module.integrand.net[-1].bias.data.fill_(1)
    torch.testing.assert_close(module(x), 2 * x)
