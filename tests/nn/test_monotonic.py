import copy
import functools
import math

import pytest
import torch
from torch import nn

import order_calib as oc
from order_calib.reference import panels
from order_calib.runtime import backends
from tests.ops.test_integrate import should_fuse
from tests.samples import DTYPES, assert_same_bits, last_step

METHODS = ["forward", "derivative", "with_derivative", "inverse"]


class Calling(nn.Module):
    """One method of a network as a module, with one tensor for a result."""

    def __init__(self, f, method):
        super().__init__()
        self.f, self.method = f, method

    def forward(self, *inputs):
        out = getattr(self.f, self.method)(*inputs)
        return torch.stack(out) if isinstance(out, tuple) else out

    def with_gradients(self, *inputs):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = self(*inputs)
        grad = torch.arange(out.numel()).view_as(out).to(out).cos()
        sources = [*inputs, *(p for p in self.parameters() if p.requires_grad)]
        return out.detach(), *torch.autograd.grad(out, sources, grad, materialize_grads=True)


def tripled(hidden, features=0, **options):
    f = oc.nn.Monotonic(hidden, context_features=features, **options)
    for parameter in f.parameters():
        parameter.data *= 3
    return f


def constant(z):
    """A network whose integrand is `elu(z) + 1` everywhere, with no floor."""
    f = oc.nn.Monotonic(4)
    f.floor.zero_()
    f.integrand.net[-1].weight.data.zero_()
    f.integrand.net[-1].bias.data.fill_(z)
    return f


def two_steps(x):
    return 3 * torch.sigmoid(8 * x - 16) + torch.sigmoid(8 * x + 8)


@functools.cache
def _trained(features):
    with torch.device("cpu"), backends.use(backends.available()[0]):
        torch.manual_seed(0)
        f, x = oc.nn.Monotonic((16, 16), context_features=features), torch.linspace(-5, 5, 256)
        f.floor.zero_()
        context = torch.randn(256, features) / 10 if features else None
        optimizer = torch.optim.Adam(f.parameters(), 0.01)
        for _ in range(800):
            optimizer.zero_grad()
            loss = (f(x, context) - two_steps(x)).square().mean()
            loss.backward()
            optimizer.step()
    assert loss < 1e-2
    return f


def trained(features=0):
    """Fitted to a curve with long flat parts, which moving nodes learn by falling. No floor."""
    return copy.deepcopy(_trained(features)).to(torch.empty(0).device)


def sweep(f, dtype):
    """Ascending inputs: dense near zero, out to a million, and adjacent floats across edges."""
    edges = panels.nodes(panels.grid_for(f.steps), torch.zeros((), dtype=dtype))[::2]
    runs = [torch.cat([edges[:40], edges[40::10], torch.tensor([0.77, 3.3, 1e6], dtype=dtype)])]
    for _ in range(4):
        runs = [runs[0].nextafter(runs[0] - 1), *runs, runs[-1].nextafter(runs[-1] + 1)]
    half = torch.cat([*runs, torch.linspace(0, 6, 300), torch.logspace(-8, 6, 60)])
    return torch.cat([half, -half]).sort().values


def assert_never_falls(f, dtype):
    f, x = f.to(dtype), sweep(f, dtype)
    # Written out, because a matrix product may round equal rows differently.
    features = getattr(f.integrand, "context_features", 0)
    context = torch.randn(features, dtype=dtype).repeat(len(x), 1) / 10 if features else None
    with torch.no_grad():
        y, derivative = f.with_derivative(x, context)
    assert y.isfinite().all()
    assert (y.diff() >= 0).all()
    assert (derivative >= 0).all()
    assert y[-1] > y[0]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("features", [0, 3])
def test_a_trained_network_never_falls(backend, features, dtype):
    assert_never_falls(trained(features), dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("features", [0, 3])
@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        ((9, 7), {}),
        ((8,), {"steps": 1}),
        ((5, 5), {"activation": "tanh"}),
        ((7, 7, 7, 7), {}),
        ((33, 40), {}),
    ],
    ids=str,
)
def test_a_network_with_tripled_weights_never_falls(backend, hidden, options, features, dtype):
    assert_never_falls(tripled(hidden, features, **options), dtype)


class Rough(nn.Module):
    """Jumps by thirty orders of magnitude between nodes, and is often zero."""

    def forward(self, t):
        return (35 * (1000 * t).sin()).exp() * ((777 * t).cos() > -0.5)


def test_any_integrand_never_falls():
    f = oc.nn.Monotonic(1)
    f.integrand = Rough()
    assert_never_falls(f, torch.float32)


def test_equal_contexts_give_equal_values_however_their_layers_round(backend):
    f = oc.nn.Monotonic((5, 5), context_features=2)
    x, context = torch.tensor([[1.3], [-0.4]]).repeat(1, 6), torch.randn(3, 2).repeat(2, 2, 1)

    def jitter(module, inputs, out):
        return out + 1e-4 * torch.randn_like(out)

    for layers in (f.net, f.integrand.net):  # the second hook also rules out the kernels
        layers.register_forward_hook(jitter)
        y = f(x, context)
        assert torch.equal(y[:, :3], y[:, 3:])
        assert y.unique().numel() == 6


@pytest.mark.parametrize("steps", [1, 50, 333, 4096])
def test_the_edges_are_exact_and_reach_the_thousands(steps):
    grid = panels.grid_for(steps)
    narrow, wide = (panels.nodes(grid, torch.zeros((), dtype=dtype)) for dtype in DTYPES[:2])
    assert torch.equal(narrow.double(), wide)
    assert (wide.diff() > 0).all()
    assert wide[-1] == grid.last_edge >= 2**14


@pytest.mark.parametrize(("steps", "tolerance"), [(10, 1e-4), (50, 2e-7), (200, 1e-9)])
def test_more_steps_come_closer_to_the_integral(backend, steps, tolerance):
    f = oc.nn.Monotonic((8, 8), steps=steps, activation="tanh").double()
    f.integrand.net[-1].bias.data.fill_(-1)  # away from the bend of elu
    x = torch.linspace(-3.01, 3.01, 30, dtype=torch.float64)
    exact = oc.reference.integrate(f.integrand, x, steps=100) + f.floor * x
    torch.testing.assert_close(f(x), exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("make", [trained, lambda features: tripled((8, 8), features)])
def test_the_derivative_is_a_finite_difference(backend, make):
    f, context = make(3).double(), torch.randn(3, dtype=torch.float64) / 10
    edge = panels.grid_for(f.steps).panel_width
    x = torch.tensor([0, edge, -20 * edge, 100.3, -5e3, 3e4, -1e6], dtype=torch.float64)
    x = torch.cat([x, 2 * torch.randn(40, dtype=torch.float64)]).requires_grad_()
    step = 1e-7 * x.detach().abs().clamp(min=1)
    difference = (f(x + step, context) - f(x - step, context)) / (2 * step)
    y, derivative = f.with_derivative(x, context)
    torch.testing.assert_close(derivative, difference, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(derivative, torch.autograd.grad(y.sum(), x)[0])
    torch.testing.assert_close((y, derivative), (f(x, context), f.derivative(x, context)))


def of_all_its_tensors(hidden, features, method):
    """A method as a function of its inputs and the parameters, and values for them."""
    f = oc.nn.Monotonic(hidden, context_features=features, steps=5, activation="tanh")
    module = Calling(f, method).double()
    names, values = zip(*module.named_parameters(), strict=True)
    x = torch.tensor([-2.7, 0.4], dtype=torch.float64, requires_grad=True)
    context = torch.randn(2, features, dtype=torch.float64, requires_grad=True)

    def function(x, context, *values):
        state = dict(zip(names, values, strict=True))
        return torch.func.functional_call(module, state, (x, context))

    return function, (x, context, *values)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("hidden", "features"), [((3,), 0), ((3, 2), 1)], ids=str)
def test_gradients(backend, hidden, features, method):
    assert torch.autograd.gradcheck(*of_all_its_tensors(hidden, features, method))


@pytest.mark.parametrize("method", METHODS)
def test_forward_batched_and_second_derivatives(method):
    function, inputs = of_all_its_tensors((2,), 1, method)
    quick = {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, **quick
    )
    assert torch.autograd.gradgradcheck(function, inputs, **quick)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("hidden", "activation"),
    [((1,), "tanh"), ((64,), "relu"), ((7, 13), "relu"), ((20, 9), "tanh"), ((57, 16), "tanh")],
    ids=str,
)
def test_the_kernels_follow_the_reference(native, hidden, activation, method, dtype):
    f = oc.nn.Monotonic(hidden, context_features=3, steps=12, activation=activation)
    module = Calling(f, method).to(dtype)
    inputs = 2 * torch.randn(3, 23, dtype=dtype), torch.randn(3, 1, 3, dtype=dtype)
    actual = module.with_gradients(*inputs)
    is_fused = "Monotonic" in last_step(f(*inputs))
    assert is_fused == should_fuse(native, hidden, activation, dtype)
    with backends.use(backends.REFERENCE):
        expected = module.with_gradients(*inputs)
    # A second derivative is a difference of nodes, so it rounds as they do, however small it is.
    sizes = [e.abs().max().item() for e in expected]
    sizes[1] = max(sizes[:2])
    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    for a, e, size in zip(actual, expected, sizes, strict=True):
        torch.testing.assert_close(a, e, atol=tolerance * size, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_kernels_follow_the_reference_on_edges_and_on_the_line(native, method):
    module = Calling(oc.nn.Monotonic((4, 4), steps=5, activation="tanh"), method).double()
    x = torch.tensor([0, 1, -2, 4, 2**14, -(2**14), 1e4, 3e4, -1e6], dtype=torch.float64)
    actual = module.with_gradients(x)
    with backends.use(backends.REFERENCE):
        torch.testing.assert_close(actual, module.with_gradients(x))


def test_many_elements_repeat_and_do_not_depend_on_their_batch(native, threads):
    threads(3)
    module = Calling(oc.nn.Monotonic((3,), steps=5, activation="tanh"), "with_derivative")
    x = torch.randn(270_000)
    actual = module.with_gradients(x)
    assert_same_bits(module.with_gradients(x), actual)
    assert_same_bits(module(x[-70:]).detach(), actual[0][:, -70:])
    with backends.use(backends.REFERENCE):
        expected = module.double().with_gradients(x.double())
    torch.testing.assert_close([t.double() for t in actual], list(expected), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_frozen_parameters(backend, method):
    module = Calling(oc.nn.Monotonic((5, 5), context_features=1), method)
    x, context = torch.randn(6), torch.randn(6, 1)
    expected = module.with_gradients(x, context)[:3]
    torch.testing.assert_close(module.requires_grad_(False).with_gradients(x, context), expected)
    out = module(x.requires_grad_(), context)
    out.backward(torch.arange(out.numel()).view_as(out).cos())
    torch.testing.assert_close(x.grad, expected[1])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("contexts", [(0, 3, 2), (3, 2)], ids=str)
def test_an_empty_batch(backend, contexts, method):
    module = Calling(oc.nn.Monotonic(5, context_features=2), method)
    out, *grads = module.with_gradients(torch.zeros(0, 3), torch.zeros(contexts))
    assert out.shape[-2:] == (0, 3)
    assert not any(grad.any() for grad in grads)


def test_nan_and_infinity_stay_where_they_are(backend):
    f, x = constant(0), torch.tensor([math.nan, math.inf, -math.inf, 2.5, 1e30])
    torch.testing.assert_close(f(x), x, equal_nan=True)
    assert constant(-200)(x[1:]).tolist() == [0, 0, 0, 0]
    f = oc.nn.Monotonic(4, context_features=1)
    for method in (f, f.derivative, f.inverse):
        out = method(torch.ones(3), torch.tensor([[0], [math.nan], [1]]))
        assert out.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("seed", range(3))
def test_the_inverse_has_no_fixed_range(backend, seed, activation, dtype):
    torch.manual_seed(seed)
    f = oc.nn.Monotonic((8, 8), context_features=1, activation=activation).to(dtype)
    x = torch.tensor([-1e6, -300, -1, -1e-9, 0, 1e-3, 2, 500, 1e9], dtype=dtype)
    context = torch.randn(9, 1, dtype=dtype)
    y, tolerance = f(x, context), 200 * torch.finfo(dtype).eps
    torch.testing.assert_close(f(f.inverse(y, context), context), y, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("features", [0, 3])
def test_the_inverse_of_a_flat_part_is_its_end_nearest_to_zero(backend, features):
    f, context = trained(features), torch.zeros(features)
    x = torch.cat([torch.tensor([-1e6, -300]), torch.linspace(-8, 8, 65), torch.tensor([300, 1e6])])
    y = f(x, context)
    assert (y[0], y[-1]) == (y[1], y[-2])
    root = f.inverse(y, context)
    torch.testing.assert_close(f(root, context), y, atol=1e-6, rtol=1e-6)
    assert (f(0.999 * root, context) != y)[root != 0].all()
    assert f.inverse(torch.stack([y[0] - 1e-3, y[-1] + 1e-3]), context).isnan().all()


def test_the_inverse_is_nan_where_there_is_none(backend):
    f, y = constant(-60), torch.tensor([1e30, math.inf, math.nan, 0, 1], requires_grad=True)
    x = f.inverse(y)
    assert x.isnan().tolist() == [True, True, True, False, False]
    x[3].backward()
    assert y.grad[:3].tolist() == [0, 0, 0]
    assert all(p.grad.isfinite().all() for p in f.parameters())


@pytest.mark.parametrize("hidden", [(4,), (33, 40)], ids=str)
def test_a_new_module_has_a_root_where_its_integrand_has_faded(backend, hidden):
    f, y = oc.nn.Monotonic(hidden), torch.tensor([-1e6, -5, 0.3, 5, 1e6])
    f.integrand.net[-1].weight.data.zero_()
    f.integrand.net[-1].bias.data.fill_(-200)
    torch.testing.assert_close(f.inverse(y), 100 * y, rtol=1e-5, atol=0)
    torch.testing.assert_close(f.derivative(y), torch.full_like(y, 0.01))


def test_a_round_trip_does_not_depend_on_the_parameters(backend):
    f = oc.nn.Monotonic(3, context_features=1).double()
    y, context = torch.randn(5, dtype=torch.float64), torch.randn(5, 1, dtype=torch.float64)
    grads = torch.autograd.grad(f(f.inverse(y, context), context).sum(), list(f.parameters()))
    assert max(grad.abs().max() for grad in grads) < 1e-9


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_types_compute_in_float32(backend, dtype):
    module = Calling(oc.nn.Monotonic((5, 5), context_features=1), "forward").to(dtype)
    inputs = torch.randn(6).to(dtype), torch.randn(6, 1).to(dtype)
    out, *grads = module.with_gradients(*inputs)
    assert {grad.dtype for grad in grads} == {dtype}
    torch.testing.assert_close(out, module.float()(*(t.float() for t in inputs)))


@pytest.mark.parametrize("shapes", [((), (4, 2)), ((4, 1), (3, 2)), ((4, 1), (1, 4, 2))], ids=str)
def test_inputs_broadcast_with_contexts(backend, shapes):
    f, (x, context) = oc.nn.Monotonic(4, context_features=2), map(torch.randn, shapes)
    shape = torch.broadcast_shapes(x.shape, context.shape[:-1])
    written_out = x.expand(shape).clone(), context.expand(*shape, 2).clone()
    torch.testing.assert_close(f(x, context), f(*written_out))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("x", "context", "error", "message"),
    [
        ((5, 1), (5, 8), ValueError, r"is \(5, 1\) and context is \(5, 8\).*pass .\[\.\.\., 0\]"),
        ((4,), (5, 8), ValueError, r"must broadcast.*is \(4,\) and context is \(5, 8\)"),
        ((5,), (5, 7), ValueError, r"8 context_features, and context is \(5, 7\)"),
        ((5,), None, ValueError, "8 context_features, and context is None"),
        ((5,), (), ValueError, "last axis of features"),
        (torch.arange(5), (5, 8), TypeError, "^[xy] must be float32.*torch.int64"),
        ([1.0], (8,), TypeError, "^[xy] must be a torch.Tensor"),
        ((5,), torch.zeros(8, device="meta"), ValueError, "same device"),
    ],
)
def test_errors(x, context, error, message, method):
    inputs = [torch.zeros(t) if isinstance(t, tuple) else t for t in (x, context)]
    with pytest.raises(error, match=message):
        getattr(oc.nn.Monotonic(3, context_features=8), method)(*inputs)
