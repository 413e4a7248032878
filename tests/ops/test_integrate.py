import math

import pytest
import torch
from torch import nn

import order_calib as oc
from order_calib.reference import quadrature
from order_calib.runtime import backends
from tests.samples import DTYPES, assert_close_by_row, assert_same_bits, last_step


def should_fuse(backend, hidden, activation, dtype):
    """For up to two layers. CUDA leaves some pairs of tanh layers to cuBLAS."""
    if backend.name.startswith("cpu") or activation == "relu" or len(hidden) == 1:
        return True
    if dtype == torch.float64:
        return max(hidden) <= 32
    return hidden[0] <= 56 or hidden[1] >= 16


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class Integral(nn.Module):
    def __init__(self, hidden, features, steps=50, activation="tanh"):
        super().__init__()
        self.g = oc.nn.Integrand(hidden, context_features=features, activation=activation)
        self.steps = steps

    def forward(self, upper, lower, context=None):
        return oc.integrate(self.g, upper, lower, context=context, steps=self.steps)

    def with_gradients(self, inputs, grad):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = self(*inputs)
        return out.detach(), *torch.autograd.grad(
            out, [*inputs, *self.parameters()], grad.to(out.dtype)
        )


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 9, 50])
def test_polynomials_up_to_the_rules_degree_are_exact(steps):
    degree = steps + 1 - steps % 2
    powers = torch.arange(degree + 1, dtype=torch.float64)
    integrals = oc.integrate(lambda t: t**powers, torch.ones_like(powers), -0.5, steps=steps)
    expected = (1 - (-0.5) ** (powers + 1)) / (powers + 1)
    torch.testing.assert_close(integrals, expected, rtol=0, atol=2e-15)


def test_exp_with_sixteen_steps():
    integral = oc.integrate(torch.exp, torch.tensor(1.0, dtype=torch.float64), steps=16)
    assert abs(integral.item() - (math.e - 1)) < 1e-13


@pytest.mark.parametrize("constant", [lambda a, t: a, lambda a, t: a + 0 * t])
def test_a_closure_gets_its_gradient_from_a_lower_limit_that_is_not_zero(constant):
    a = torch.tensor(7.0, requires_grad=True)
    oc.integrate(lambda t: constant(a, t), torch.tensor(5.0), 2.0).backward()
    assert a.grad.item() == pytest.approx(3)


def test_a_bias_gets_its_gradient_from_a_lower_limit_that_is_not_zero(backend):
    g = oc.nn.Integrand(4)
    g.net[-1].weight.data.zero_()
    g.net[-1].bias.data.fill_(6)
    integral = oc.integrate(g, torch.tensor(5.0), 2.0)
    integral.backward()
    assert (integral.item(), g.net[-1].bias.grad.item()) == pytest.approx((21, 3))


@pytest.mark.parametrize("hidden", [(3,), (3, 2), (2, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("side", [-1, 1])
def test_first_and_second_derivatives(backend, hidden, side):
    module = Integral(hidden, 2, steps=24).double()
    # The limits' gradients are those of the true integral, and differences see those of the rule.
    # The two agree only where the rule has converged, which is slow across the kink of elu. The
    # last layer's weights add up to under 2, so this bias keeps the integrand on one side of it.
    module.g.net[-1].bias.data.fill_(2 * side)
    names, values = zip(*module.named_parameters(), strict=True)

    def function(upper, lower, context, *values):
        return torch.func.functional_call(
            module, dict(zip(names, values, strict=True)), (upper, lower, context)
        )

    inputs = (doubles(2), doubles(1), doubles(2, 2), *values)
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_across_the_kink_the_limits_gradients_are_the_integrands_values(backend):
    module = Integral((3,), 0, steps=8).double()
    limits = [torch.tensor([value], dtype=torch.float64) for value in (3, -3)]
    module.g.net[-1].bias.data -= module.g.net(limits[0] * 0).detach()
    _, for_upper, for_lower, *_ = module.with_gradients(limits, torch.ones(1))
    torch.testing.assert_close([for_upper, -for_lower], [module.g(t) for t in limits])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    "hidden",
    [
        (1,),
        (8,),
        (9,),
        (64,),
        (1, 1),
        (7, 13),
        (10, 10),
        (33, 5),
        (4, 32),
        (17, 56),
        (49, 50),
        (57, 15),
        (64, 64),
    ],
    ids=str,
)
def test_the_kernels_follow_the_reference(native, hidden, activation, dtype):
    module = Integral(hidden, 3, 5, activation).to(dtype)
    inputs, grad = (
        [torch.randn(shape, dtype=dtype) for shape in [(3, 23), (23,), (3, 1, 3)]],
        torch.randn(3, 23),
    )
    actual = module.with_gradients(inputs, grad)
    is_fused = "Integrate" in last_step(module(*inputs))
    assert is_fused == should_fuse(native, hidden, activation, dtype)
    with backends.use(backends.REFERENCE):
        expected = module.with_gradients(inputs, grad)
    for a, e in zip(actual, expected, strict=True):
        assert_close_by_row(a.flatten(), e.flatten(), 1e-4 if dtype == torch.float32 else 1e-12)


def test_gradients_over_many_blocks_are_right_and_repeat(native, threads):
    threads(3)
    module, (*inputs, grad) = Integral((2,), 0, 1), torch.randn(3, 270_000)
    actual = module.with_gradients(inputs, grad)
    assert_same_bits(module.with_gradients(inputs, grad), actual)
    with backends.use(backends.REFERENCE):
        expected = module.double().with_gradients([t.double() for t in inputs], grad)
    torch.testing.assert_close([t.double() for t in actual], list(expected), rtol=1e-4, atol=1e-3)


def test_reversed_and_equal_limits(backend):
    module, (a, b) = Integral((5, 5), 0), torch.randn(2, 4)
    torch.testing.assert_close(module(a, b), -module(b, a))
    out, for_upper, for_lower, *rest = module.with_gradients([a, a], torch.ones(4))
    torch.testing.assert_close((for_upper, -for_lower), (module.g(a), module.g(a)))
    assert not any(t.any() for t in (out, *rest))


def test_an_empty_batch(backend):
    empty = torch.zeros(0, 3)
    out, *grads = Integral((5,), 2).with_gradients([empty, empty, torch.zeros(0, 3, 2)], empty)
    assert out.shape == (0, 3)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_types_compute_in_float32(backend, dtype):
    module, inputs = (
        Integral((5, 5), 1).to(dtype),
        [torch.randn(s).to(dtype) for s in (6, 6, (6, 1))],
    )
    out, *grads = module.with_gradients(inputs, torch.ones(6))
    assert {grad.dtype for grad in grads} == {dtype}
    torch.testing.assert_close(out, module.float()(*(t.float() for t in inputs)))


@pytest.mark.parametrize("wanted", range(3))
def test_frozen_parameters(backend, wanted):
    module, inputs = Integral((5, 5), 1), [torch.randn(s) for s in (6, 6, (6, 1))]
    expected = module.with_gradients(inputs, torch.ones(6))[1 + wanted]
    inputs[wanted].requires_grad_()
    module.requires_grad_(False)(*inputs).sum().backward()
    torch.testing.assert_close(inputs[wanted].grad, expected)


def test_a_very_negative_output_stays_positive(backend):
    g = oc.nn.Integrand(2)
    g.net[-1].weight.data.zero_()
    g.net[-1].bias.data.fill_(-50)
    assert oc.integrate(g, torch.tensor(1.0)).item() == pytest.approx(
        math.exp(-50), rel=1e-5, abs=0
    )


def test_a_changed_integrand_is_called(backend):
    g, x = oc.nn.Integrand(4), torch.randn(3)
    plain = oc.integrate(g, x)
    hook = g.register_forward_hook(lambda module, args, out: 2 * out)
    torch.testing.assert_close(oc.integrate(g, x), 2 * plain)
    hook.remove()
    g.net[1] = nn.SiLU()
    torch.testing.assert_close(oc.integrate(g, x), oc.reference.integrate(g, x))


@pytest.mark.parametrize("factors", [(2, 3), (1, -1), (1, 1 + 1e-6)], ids=str)
def test_a_loops_variable_further_in_must_be_bound(factors):
    a, x = torch.tensor(1.5, requires_grad=True), torch.tensor([-2.0, 2.0])
    late, bound = [], []
    for k in factors:
        inner = lambda t: (a * t).cos() * k  # noqa: B023, E731
        late.append(oc.integrate(lambda t: inner(t), x))  # noqa: B023
        bound.append(oc.integrate(lambda t, k=k: (a * t).cos() * k, x))
    with pytest.raises(RuntimeError, match=r"other values in the backward pass.*k=k"):
        late[0][1].backward()
    (expected,) = torch.autograd.grad((2 * a).sin() / a * factors[0], a)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(bound[0][1], a, retain_graph=True)[0], expected
        )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("change", [0, 1e-3])
def test_where_a_check_would_wait_a_changed_integrand_gives_nan(monkeypatch, device, change):
    if device == "cpu":
        monkeypatch.setattr(quadrature, "_would_wait", lambda x: True)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    a, b = torch.tensor([1.5, 2.0], device=device, requires_grad=True), torch.ones(2, device=device)
    area = oc.integrate(lambda t: a * t * b, torch.tensor([1.0, 2.0], device=device))
    assert area.tolist() == pytest.approx([0.75, 4])
    b.data += change
    (grad,) = torch.autograd.grad(area.sum(), a)
    assert grad.tolist() == pytest.approx([math.nan] * 2 if change else [0.5, 2], nan_ok=True)


def test_a_closure_keeps_the_variables_of_its_forward_pass():
    a, x, total = torch.zeros(3, requires_grad=True), torch.tensor(2.0), 0
    for i in range(3):
        total = total + oc.integrate(lambda t: a[i] * t**i, x)  # noqa: B023
    torch.testing.assert_close(torch.autograd.grad(total, a)[0], torch.tensor([2, 2, 8 / 3]))


def test_a_step_between_the_passes_is_refused():
    f = oc.nn.Monotonic((4, 4, 4, 4))
    y = f(torch.randn(5))
    f.integrand.net[-1].bias.data += 1
    with pytest.raises(RuntimeError, match="other values in the backward pass"):
        y.sum().backward()


def test_dropout_and_nan_are_no_change():
    a, x = torch.ones(3, requires_grad=True), torch.tensor([1, math.nan, 2])
    area = oc.integrate(lambda t: nn.functional.dropout(a * t), x)
    torch.testing.assert_close(torch.autograd.grad(area.sum(), a)[0], area, equal_nan=True)


@pytest.mark.parametrize("hidden", [(8, 8), (8, 8, 8, 8)], ids=str)
def test_what_backward_keeps_does_not_grow_with_steps(backend, hidden):
    def kept(steps):
        storages = {}

        def pack(t):
            storages[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            Integral(hidden, 0, steps)(torch.randn(32, requires_grad=True), 0.0)
        return sum(storages.values())

    assert 0 < kept(400) <= kept(4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be from 1 to 4096, and it is 0"),
        ({"steps": 4097}, ValueError, "4097"),
        ({"steps": 2.5}, TypeError, "steps must be an int"),
        ({"context": None}, ValueError, "2 context_features, and context is None"),
        (
            {"context": torch.zeros(4, 3)},
            ValueError,
            r"2 context_features, and context is \(4, 3\)",
        ),
        ({"context": torch.zeros(5, 2)}, ValueError, r"upper is \(4,\) and context is \(5, 2\)"),
        ({"upper": torch.zeros(4, 1)}, ValueError, r"is \(4, 1\).*pass upper\[\.\.\., 0\]"),
        ({"upper": torch.arange(4)}, TypeError, "torch.int64"),
        ({"lower": "0"}, TypeError, "lower must be a torch.Tensor"),
        ({"lower": torch.zeros(4, device="meta")}, ValueError, "same device"),
        ({"integrand": lambda t, c: t[..., None]}, ValueError, "one value for each t"),
        ({"integrand": 3}, TypeError, "callable"),
    ],
)
def test_errors(arguments, error, message):
    g = oc.nn.Integrand(3, context_features=2)
    with pytest.raises(error, match=message):
        oc.integrate(
            **{"integrand": g, "upper": torch.zeros(4), "context": torch.zeros(4, 2)} | arguments
        )
