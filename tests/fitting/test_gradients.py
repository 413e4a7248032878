"""A calibrator's gradient is that of its logits, whatever loss is taken from them."""

import pytest
import torch

from tests.samples import FITS, LONE_FITS, fitted, scores_for


def gradient(calibrator, x, weights):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(calibrator(x), x, weights)[0]


@pytest.mark.parametrize("name", FITS)
def test_it_agrees_with_finite_differences(backend, name):
    x = scores_for(name, 4, seed=1)[0].double()
    if name == "probabilities":
        x = x**0.25  # a finite difference must be small beside each of them
    assert torch.autograd.gradcheck(fitted(name).double(), x.requires_grad_(), eps=1e-9)


@pytest.mark.parametrize("name", [name for name in FITS if name not in LONE_FITS])
def test_at_a_tie_for_the_top_the_first_class_is_ahead(backend, name):
    calibrator = fitted(name).double()
    tied = torch.tensor([[0.3, 0.3, 0.2, 0.1, 0.06, 0.04]], dtype=torch.float64)
    ahead = tied.clone()
    ahead[0, 0] += 1e-9
    weights = torch.randn_like(tied)
    actual, expected = (gradient(calibrator, x, weights) for x in (tied, ahead))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
