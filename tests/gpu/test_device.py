"""What only a real GPU can show."""

import pytest
import torch

import order_calib as oc
from tests.pytorch.subjects import SUBJECTS, WithSlopes, sample
from tests.samples import DESIGNS, assert_same_bits, miscalibrated, module_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[*SUBJECTS, *DESIGNS])
def case(request):
    """A module, an input and a gradient, on the first GPU."""
    if request.param in SUBJECTS:
        module, x = SUBJECTS[request.param](), sample(request.param, 300)
    else:
        module, x = WithSlopes(oc.order_preserving, request.param), torch.randn(300, request.param)
    return module.cuda(), x.cuda(), torch.randn_like(x).cuda()


def test_the_kernels_run():
    assert oc.backend(torch.zeros(1, device="cuda")) == "cuda"


def test_the_cpu_agrees(case):
    module, x, grad = case
    actual = module_gradients(module.double(), x.double(), grad)
    expected = module_gradients(module.cpu(), x.cpu().double(), grad.cpu())
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-6, atol=1e-6)


def test_a_side_stream_and_no_waiting(case):
    module, x, grad = case
    expected, late, side = (
        module_gradients(module, x, grad)[:2],
        torch.zeros_like(x),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)  # a kernel on another stream would read zeros
            actual = module_gradients(module, late.copy_(x), grad)[:2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    torch.testing.assert_close(actual, expected)


def test_graph_capture(case):
    module, x, grad = case
    held, graph, side = x.flip(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = module_gradients(module, x, grad)[:2]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        actual = module_gradients(module, held, grad)[:2]
    held.copy_(x)
    graph.replay()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["order_preserving", "oi", "oi-head", "diag", "fit-auto"])
def test_inductor(name):
    torch.compiler.reset()
    module, x = SUBJECTS[name]().cuda(), sample(name, 300).cuda()
    grad = torch.randn_like(x)
    actual = module_gradients(torch.compile(module, fullgraph=True), x, grad)
    torch.testing.assert_close(actual, module_gradients(module, x, grad), rtol=2e-3, atol=2e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu(case):
    module, x, grad = case
    expected = module_gradients(module, x, grad)
    actual = module_gradients(module.to(1), x.to(1), grad.to(1))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(actual, expected, check_device=False)


def test_a_fit_returns_to_the_device_of_its_logits():
    x, labels = miscalibrated(500, 200)
    calibrator = oc.fit(x.cuda(), labels.cuda(), folds=2)
    assert all(buffer.is_cuda for buffer in calibrator.buffers())
    assert oc.metrics.nll(x.cuda(), labels.cuda()) == pytest.approx(oc.metrics.nll(x, labels))
    assert_same_bits(calibrator.cpu()(x), oc.fit(x, labels, folds=2)(x))
