"""The choice among candidates, the blend, and the optimiser."""

import types

import pytest
import torch

import order_calib as oc
from order_calib.data.independence.examples import Examples
from order_calib.data.independence.folds import Folds
from order_calib.fitting.method import Method
from order_calib.fitting.methods import networks, slopes
from order_calib.fitting.minimise import minimise, with_gradient
from order_calib.fitting.shrink import fit_and_shrink
from tests.samples import miscalibrated


def folds_of(rows, count):
    numbers = torch.arange(rows)
    return Folds(Examples(numbers, 1.0, (), torch.ones(rows), numbers), count, torch.Generator())


class Guesses(Method):
    """Each candidate is a fixed guess at every target, and the start guesses 0."""

    def predict(self, model, rows):
        return torch.full((len(rows),), model)


def blended(targets, guesses, folds):
    view = types.SimpleNamespace(
        scaled=lambda _: 0 * targets, losses=lambda outputs: (outputs - targets).square()
    )
    problem = types.SimpleNamespace(
        folds=folds, can_learn=True, options=types.SimpleNamespace(guard=True, progress=False)
    )
    method = Guesses(problem, view)
    method.fit = lambda: [method.candidate("guess", [g] * folds.count, True) for g in guesses]
    return fit_and_shrink(method)


def test_the_best_candidate_wins_and_is_shrunk_as_far_as_the_rows_say():
    ((share, winner),) = blended(torch.full((100,), 0.6), [-3.0, 1.0, 9.0], folds_of(100, 5)).used
    assert winner.models[0] == 1.0 and share == pytest.approx(0.6)


def test_the_blend_is_scored_on_rows_that_it_did_not_see():
    folds = folds_of(100, 2)
    targets = torch.where(folds.of_row == 0, 0.6, 1.0)
    blend = blended(targets, [1.0], folds)
    assert blend.used[0][0] == pytest.approx(0.8)
    torch.testing.assert_close(blend.outputs, 1.6 - targets)


def test_a_fold_is_never_trained_on_its_own_rows():
    # A model that has seen a row of random labels would beat the temperature on it.
    x = 3 * torch.randn(300, 60)
    report = oc.fit(
        x, x.softmax(1).multinomial(1)[:, 0], method="matrix", penalty=1.0, guard=False
    ).report
    assert report.gain_interval[1] < 0


def test_the_best_architecture_is_served(monkeypatch):
    monkeypatch.setattr(networks, "architectures", lambda problem: [(1, 1, 1), (30,), (1, 1)])
    report = oc.fit(*miscalibrated(1000, 6), method="op", protocol="paper", folds=2).report
    assert report.settings == {"hidden": [30]}


def test_a_fit_that_runs_out_of_steps_says_so_and_what_to_do(monkeypatch):
    rows = miscalibrated(1000, 6)
    assert oc.fit(*rows).report.converged
    monkeypatch.setattr(slopes, "_STEPS", 3)
    report = oc.fit(*rows).report
    assert not report.converged and "Did not converge" in str(report)
    assert any("Try another seed" in note for note in report.notes)


def test_minimise_solves_each_problem_of_a_batch():
    ends = torch.tensor([[1.0], [-0.5], [2.0]], dtype=torch.float64)

    def valleys(p):
        yield 1 + (p[:, 0] - ends[:, 0]).square() + 30 * (p[:, 1] - p[:, 0].square()).square()

    start = torch.zeros(3, 2, dtype=torch.float64)
    found = minimise(with_gradient(valleys), start, start + 1, 300, 1e-12)
    assert found.converged
    torch.testing.assert_close(
        found.parameters, torch.cat([ends, ends.square()], 1), atol=1e-4, rtol=0
    )
