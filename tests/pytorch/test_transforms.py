"""PyTorch's own tools, each against plain autograd."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from order_calib.runtime import backends
from tests.pytorch.subjects import SUBJECTS, sample
from tests.samples import assert_same_bits, module_gradients

pytestmark = pytest.mark.parametrize("name", SUBJECTS)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)


def test_torch_func_and_forward_mode(name):
    module, x = SUBJECTS[name]().double(), sample(name, 2).double()
    tangent = torch.randn_like(x)
    jacobian = torch.autograd.functional.jacobian(module, x)
    pushed = torch.tensordot(jacobian, tangent)
    assert pushed.abs().max() > 0.01

    close(func.vmap(module)(x[:, None])[:, 0], module(x))
    close(func.jacrev(module)(x), jacobian)
    close(torch.autograd.functional.jacobian(module, x, vectorize=True), jacobian)
    close(func.jvp(module, (x,), (tangent,))[1], pushed)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(module(forward_ad.make_dual(x, tangent))).tangent, pushed)

    def loss(parameters, x, grad):
        return (func.functional_call(module, parameters, x[None]) * grad).sum()

    each = func.vmap(func.grad(loss), (None, 0, 0))(dict(module.named_parameters()), x, tangent)
    close([g.sum(0) for g in each.values()], list(module_gradients(module, x, tangent)[2:]))


def test_the_reference_agrees(name):
    module, x = SUBJECTS[name]().double(), sample(name).double()
    grad = torch.randn_like(x)
    with backends.use(backends.REFERENCE):
        expected = module_gradients(module, x, grad)
    close(module_gradients(module, x, grad), expected)


def test_autocast_changes_nothing(name):
    module, x = SUBJECTS[name](), sample(name).bfloat16()
    with torch.autocast("cpu"):
        out = module(x)
    assert out.dtype == torch.float32
    assert_same_bits(out, module(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    module, x = SUBJECTS[name](), sample(name).requires_grad_()
    grad = torch.randn_like(x)
    out = checkpoint(module, x, use_reentrant=reentrant)
    out.backward(grad)
    assert_same_bits(
        (out, x.grad, *(p.grad for p in module.parameters())), module_gradients(module, x, grad)
    )


def test_inference_mode_and_then_training(name):
    module, x = SUBJECTS[name](), sample(name)
    with torch.inference_mode():
        out = module(x.clone())
    assert_same_bits(module_gradients(module, x, x)[0], out)


def test_meta_and_fake_tensors(name):
    module, x = SUBJECTS[name](), sample(name)
    shapes = [t.shape for t in module_gradients(module, x, x)]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = mode.from_tensor(x)
        assert [t.shape for t in module_gradients(module, fake, fake)] == shapes
    assert [
        t.shape for t in module_gradients(module.to("meta"), x.to("meta"), x.to("meta"))
    ] == shapes
