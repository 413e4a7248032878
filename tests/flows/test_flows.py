"""`Monotonic` in torch.distributions, in the compiler, and beside UMNN and zuko."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributions import Normal, TransformedDistribution

import order_calib as oc
from tests.nn.test_monotonic import METHODS, Calling, tripled


@pytest.mark.parametrize("features", [0, 2])
def test_a_density_integrates_to_one_and_describes_its_samples(features):
    f = tripled((16, 16), features, activation="tanh").requires_grad_(False)
    flow = TransformedDistribution(Normal(0.0, 1.0), f.transform(torch.randn(features) / 4).inv)
    x = flow.icdf(torch.linspace(1e-6, 1 - 1e-6, 2001))
    x = torch.lerp(x[:-1, None], x[1:, None], torch.arange(50) / 50).flatten()
    mass = torch.cumulative_trapezoid(flow.log_prob(x).exp().double(), x.double())
    assert mass[-1].item() == pytest.approx(1, abs=1e-4)
    quartiles = flow.sample((20_000,)).quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert mass[torch.searchsorted(x, quartiles)].tolist() == pytest.approx(
        [0.25, 0.5, 0.75], abs=0.015
    )


def test_a_flow_on_a_skewed_target_has_all_its_mass():
    torch.manual_seed(2)
    f = oc.nn.Monotonic((32, 32))
    flow = TransformedDistribution(Normal(0.0, 1.0), f.transform().inv)
    optimizer = torch.optim.Adam(f.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        flow.log_prob(torch.empty(256).exponential_() - 1).mean().neg().backward()
        optimizer.step()
    f.requires_grad_(False)
    # One normal draw in five million is further out.
    noise = torch.tensor([-5.2, 5.2])
    assert f.inverse(noise).abs().max() < 1000
    x = torch.linspace(-7.6, 7.6, 100_001).sinh()
    mass = torch.trapezoid(flow.log_prob(x).exp().double(), x.double())
    assert mass.item() == pytest.approx(1, abs=1e-4)
    f.floor.zero_()
    assert f.inverse(noise).isnan().any()


def test_a_transform_has_its_contexts_shape_and_passes_gradients_to_it():
    f, context = oc.nn.Monotonic(4, context_features=2), torch.randn(3, 2, requires_grad=True)
    transform = f.transform(context)
    flow = TransformedDistribution(Normal(0.0, 1.0), transform.inv)
    samples = flow.rsample((5,))
    assert (flow.batch_shape, samples.shape) == ((3,), (5, 3))
    assert len(samples.unique()) == 15
    assert torch.autograd.grad(samples.sum(), context)[0].all()
    x = torch.randn(3)
    y = transform(x)
    torch.testing.assert_close(
        transform.call_and_ladj(x), (y, transform.log_abs_det_jacobian(x, y))
    )
    cached = transform.with_cache()
    assert cached.inv(cached(x)) is x


@pytest.mark.parametrize("hidden", [(4, 4), (4, 4, 4, 4)], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_compiles_to_one_graph(method, hidden):
    torch.compiler.reset()
    module = Calling(oc.nn.Monotonic(hidden, context_features=2, steps=5), method)
    compiled = Calling(torch.compile(module, fullgraph=True, backend="aot_eager"), "__call__")
    inputs = torch.tensor([-3e4, -1.5, 0.2, 40]), torch.randn(4, 2)
    torch.testing.assert_close(
        compiled.with_gradients(*inputs), module.with_gradients(*inputs), equal_nan=True
    )


@pytest.mark.parametrize("result", ["value", "derivative", "both", "inverse"])
def test_opcheck(native, result):
    ops = torch.ops.order_calib
    shapes = 4, (4, 2), (4, 2), (3, 3), 3, (1, 3), 1
    x, affine, context, *layers = (torch.rand(s, requires_grad=True) for s in shapes)
    rows = ops.equal_rows(context.detach())[0]
    tensors = x, affine, torch.tensor(0.01), rows, context, *layers, *[None] * 4
    arguments = *tensors, result, 8, [3], False
    for op, given in [(ops.monotonic, arguments), (ops.equal_rows, (context.detach(),))]:
        assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


def test_inductor_never_falls_and_inverts():
    f = tripled((6, 6), 2, activation="tanh").requires_grad_(False)
    x, context = torch.linspace(-3, 3, 101), torch.randn(2).repeat(101, 1)

    def there_and_back(x, context):
        y = f(x, context)
        return y, f(f.inverse(y, context), context)

    y, again = torch.compile(there_and_back, fullgraph=True)(x, context)
    assert (y.diff() >= 0).all()
    torch.testing.assert_close((y, again), (f(x, context),) * 2)


@pytest.mark.parametrize("method", METHODS)
def test_no_value_is_read_on_the_host(method):
    module = Calling(oc.nn.Monotonic((4, 4), context_features=2), method).to("meta")
    out, for_x, *_ = module.with_gradients(*(torch.zeros(s, device="meta") for s in (5, (5, 2))))
    assert out.shape[-1:] == for_x.shape == (5,)


def test_the_reference_evaluates_only_the_panels_that_it_needs():
    f, nodes = oc.nn.Monotonic(4, context_features=1), []
    f.integrand.register_forward_hook(lambda module, inputs, out: nodes.append(len(out)))
    x, context = torch.tensor([-4.2, 0.3]), torch.randn(2, 1)
    for method, most in [(f, 65), (lambda x, c: f.inverse(f(x, c), c), 150)]:
        nodes.clear()
        method(x, context)
        assert 0 < sum(nodes) <= most


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS)
def test_a_trace_serves_inputs_beyond_its_example(method):
    module = Calling(oc.nn.Monotonic(4, context_features=2, activation="tanh"), method)
    traced = torch.jit.trace(module, (torch.zeros(3), torch.zeros(3, 2)), check_trace=False)
    inputs = 30 * torch.randn(5), torch.randn(5, 2)
    torch.testing.assert_close(traced(*inputs), module(*inputs))


@pytest.mark.parametrize(("method", "features"), [("forward", 0), ("inverse", 2)])
def test_onnx_runtime_gives_the_same_results(method, features, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    f = oc.nn.Monotonic((4, 4), context_features=features, steps=5, activation="tanh")
    inputs = {"x": 3 * torch.randn(9)} | ({"c": torch.randn(9, 2)} if features else {})
    module, path = Calling(f, method).eval(), tmp_path / "f.onnx"
    torch.onnx.export(module, tuple(inputs.values()), path, input_names=[*inputs], verbose=False)
    (actual,) = runtime.InferenceSession(path).run(None, {k: t.numpy() for k, t in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(actual), module(*inputs.values()))


@pytest.mark.parametrize(("steps", "tolerance"), [(50, 1e-4), (500, 2e-6)])
def test_umnns_weights_give_umnns_results(steps, tolerance):
    umnn = pytest.importorskip("UMNN")
    theirs = umnn.MonotonicNN(3, [20, 20], nb_steps=steps)
    ours = oc.nn.Monotonic((20, 20), context_features=2, steps=steps)
    ours.load_state_dict(theirs.state_dict())
    x, context = 3 * torch.randn(50, 1), torch.randn(50, 2)
    torch.testing.assert_close(
        ours(x[:, 0], context), theirs(x, context)[:, 0], atol=tolerance, rtol=1e-5
    )


def test_the_example_learns_and_plots(tmp_path):
    script, picture = Path(__file__).parents[2] / "examples" / "flow.py", tmp_path / "flow.png"
    command = [sys.executable, script, "--steps", "150", "--output", picture]
    printed = subprocess.check_output(command, encoding="utf-8")
    normal, flow = map(float, re.findall(r"^NLL.* (\S+)$", printed, re.MULTILINE))
    assert flow < normal - 0.3
    assert float(re.findall(r"samples is at (\S+)", printed)[0]) < 1000
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda flow: pickle.loads(pickle.dumps(flow))])
def test_a_flow_survives_a_pickle_and_a_copy(twin_of):
    f, x = oc.nn.Monotonic(8, context_features=2), torch.randn(5)
    base = torch.distributions.Normal(0.0, 1.0)
    flow = torch.distributions.TransformedDistribution(base, f.transform(torch.randn(5, 2)).inv)
    twin_f, twin = twin_of((f, flow))
    torch.testing.assert_close(twin.log_prob(x), flow.log_prob(x))
    twin.rsample((3,)).sum().backward()
    assert all(p.grad is not None for p in twin_f.parameters())
    assert all(p.grad is None for p in f.parameters())
