"""A fused route never ignores what a user has changed in a module."""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere
from torch.nn.utils import parametrize

import order_calib as oc
from order_calib.maps.ensemble import Ensemble
from order_calib.runtime import backends
from tests.ops.test_serving import calibrator, corrected, curves
from tests.samples import shaken, with_gradients

WIDTH = 10


class Route(NamedTuple):
    make: Callable[[], nn.Module]
    # The names of the modules inside that a kernel stands in for.
    parts: list[str]
    call: Callable = lambda module, x: module(x)


def networks():
    members = [oc.nn.OrderInvariant(WIDTH, 8) for _ in range(2)]
    return oc.Calibrator(Ensemble(WIDTH, -1, None, members, 4.0, 0.8), WIDTH, -1, False, False)


def inside(net):
    return [net, f"{net}.0", f"{net}.1", f"{net}.2"]


def in_context(f, x):
    return f(x, x.flip(1)[..., None])


def probabilities(module, x):
    return module.predict_proba(x)


INTEGRAND = ["integrand", *inside("integrand.net")]
ROUTES = {
    "OrderInvariant": Route(lambda: oc.nn.OrderInvariant(WIDTH, 8), inside("net")),
    "OrderPreserving": Route(lambda: oc.nn.OrderPreserving(WIDTH, 8), inside("net")),
    "Diagonal": Route(lambda: oc.nn.Diagonal(8, panels=16), INTEGRAND),
    "Monotonic": Route(
        lambda: oc.nn.Monotonic(8, context_features=1, steps=5), INTEGRAND, in_context
    ),
    "integrate": Route(lambda: oc.nn.Integrand(8), ["", *inside("net")], oc.integrate),
    "networks": Route(networks, ["", "map", *inside("map.members.1.net")], probabilities),
    "calibrator": Route(lambda: calibrator(WIDTH), ["", "map"], probabilities),
    "class stage": Route(
        lambda: corrected(calibrator(WIDTH), "matrix"), ["map", "map.first"], probabilities
    ),
    "curves": Route(lambda: curves(WIDTH, 3), ["", "map"], probabilities),
}


def halved(values):
    """The first of a hook's tuple."""
    return (None if values[0] is None else values[0] / 2, *values[1:])


def only(part, hook):
    return lambda module, *args: hook(module, *args) if module is part else None


def halve_output(module, args, out):
    return out / 2


def halve_first(module, values, *_):
    module.was_hooked = True
    return halved(values)


def replace_forward(part):
    forward = part.forward
    part.forward = lambda *args: forward(*args) / 2


def subclass(part):
    class Halving(type(part)):
        def forward(self, *args):
            return super().forward(*args) / 2

    part.__class__ = Halving


CHANGES = {
    "forward hook": lambda part: part.register_forward_hook(halve_output),
    "forward pre-hook": lambda part: part.register_forward_pre_hook(halve_first),
    "backward hook": lambda part: part.register_full_backward_hook(halve_first),
    "backward pre-hook": lambda part: part.register_full_backward_pre_hook(halve_first),
    "global forward hook": lambda part: everywhere.register_module_forward_hook(
        only(part, halve_output)
    ),
    "global forward pre-hook": lambda part: everywhere.register_module_forward_pre_hook(
        only(part, halve_first)
    ),
    "global backward hook": lambda part: everywhere.register_module_full_backward_hook(
        only(part, halve_first)
    ),
    "global backward pre-hook": lambda part: everywhere.register_module_full_backward_pre_hook(
        only(part, halve_first)
    ),
    "replaced forward": replace_forward,
    "subclass": subclass,
}


def results(route, module, x, grad):
    """With a gradient and without, and the gradients for the input and the parameters."""
    with torch.no_grad():
        served = route.call(module, x)
    x = x.clone().requires_grad_()
    out = route.call(module, x)
    sources = [x, *(p for p in module.parameters() if p.requires_grad)]
    return torch.cat([t.flatten() for t in (served, out, *torch.autograd.grad(out, sources, grad))])


def assert_is_followed(route, module, change):
    x, grad = torch.randn(2, 4, WIDTH)
    before = results(route, module, x, grad)
    with change() or contextlib.nullcontext():
        after = results(route, module, x, grad)
        with backends.use(backends.REFERENCE):
            expected = results(route, module, x, grad)
    torch.testing.assert_close(after, expected, rtol=1e-3, atol=1e-3)
    return not torch.allclose(after, before, rtol=1e-5, atol=1e-6)


def built(route):
    module = route.make()
    return shaken(module) if any(p.requires_grad for p in module.parameters()) else module


# A backward hook warns where nothing before it needs a gradient.
@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("name", "change"), [(name, change) for name in ROUTES for change in CHANGES]
)
def test_a_change_to_any_part_counts(native, name, change):
    route = ROUTES[name]
    for path in route.parts:
        module = built(route)
        part = module.get_submodule(path)
        has_counted = assert_is_followed(route, module, lambda part=part: CHANGES[change](part))
        # A backward hook changes the gradient for `t`, which Leibniz's rule does not read.
        assert has_counted or (change.endswith("backward hook") and part.was_hooked), path


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


@pytest.mark.parametrize("name", [*ROUTES, "Temperature"])
def test_a_parametrisation_counts(native, name):
    route = ROUTES.get(name, Route(oc.nn.Temperature, []))
    module = built(route)
    twin, x = copy.deepcopy(module), torch.randn(4, WIDTH)
    for path, parameter in list(twin.named_parameters()):
        owner, _, key = path.rpartition(".")
        parametrize.register_parametrization(module.get_submodule(owner), key, Halve())
        parameter.data /= 2
    actual, expected = (
        with_gradients(lambda x, f=f: route.call(f, x), [x], x) for f in (module, twin)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
@pytest.mark.parametrize("how", ["subclass", "attribute"])
def test_a_network_of_ones_own_counts(native, family, how):
    class Flat(family):
        def network(self, seen, order):
            return 0 * super().network(seen, order)

    module = shaken((Flat if how == "subclass" else family)(WIDTH, 8))
    if how == "attribute":
        module.network = lambda seen, order: 0 * seen
    x = torch.randn(4, WIDTH)
    torch.testing.assert_close(module(x), x)
    mean = oc.Calibrator(Ensemble(WIDTH, -1, None, [module], 4.0, 1.0), WIDTH, -1, False, False)
    torch.testing.assert_close(mean.predict_proba(x), x.softmax(1))


@pytest.mark.parametrize("family", [oc.nn.OrderInvariant, oc.nn.OrderPreserving])
@pytest.mark.parametrize("method", ["write", "slopes"])
@pytest.mark.parametrize("head", [None, 3])
def test_any_method_of_ones_own_counts(native, family, method, head):
    def doubled(*args, **keywords):
        return 2 * getattr(family, method)(*args, **keywords)

    module = type("Doubled", (family,), {method: doubled})(WIDTH, 8, head=head)
    x = torch.randn(4, WIDTH)
    torch.testing.assert_close(module(x).softmax(1), (2 * x).softmax(1))


@pytest.mark.parametrize("layer", [0, -1])
def test_a_layer_may_have_no_bias(native, layer):
    module, x = shaken(oc.nn.OrderInvariant(WIDTH, 8)), torch.randn(4, WIDTH)
    module.net[layer].bias.data.zero_()
    expected = module(x)
    module.net[layer].bias = None
    torch.testing.assert_close(module(x), expected)


def test_a_new_diagonal_learns_on_the_unfused_route_too(native):
    module, (x, grad) = oc.nn.Diagonal(), torch.randn(2, 4, WIDTH)
    bias = module.integrand.net[-1].bias
    fused = torch.autograd.grad(module(x), bias, grad)
    module.integrand.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(
        torch.autograd.grad(module(x), bias, grad), fused, rtol=1e-3, atol=1e-3
    )
