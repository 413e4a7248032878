"""Fills in a fit's report."""

import dataclasses
import math
from typing import Any

from torch import Tensor

from order_calib.fitting.advice import advise_on_bias
from order_calib.fitting.cross_validation import Outcome
from order_calib.fitting.family import Problem, View
from order_calib.fitting.folds import Folds
from order_calib.maps.report import Report

_NOT_CONVERGED = (
    "Training ran out of steps, so more of the gain may be left to find. The held-out figures are "
    "those of this result, which is safe to use. Try another seed, or a simpler model: a larger "
    "penalty, smaller hidden layers, or method='oi'."
)


def with_grades(report: Report, problem: Problem, view: View, outputs: Tensor) -> Report:
    named = {
        "raw": view.scaled(1 / problem.slope),
        "temperature": view.scaled(1),
        "result": outputs,
    }
    metrics = {name: view.grades(each, problem.weights) for name, each in named.items()}
    # JSON has no infinity.
    return dataclasses.replace(
        report,
        metrics={
            name: row for name, row in metrics.items() if all(map(math.isfinite, row.values()))
        },
    )


def with_outcome(report: Report, problem: Problem, folds: Folds, outcome: Outcome) -> Report:
    view = outcome.view
    baseline, losses = view.losses(view.scaled(1)), view.losses(outcome.outputs)
    gain = folds.gain(folds.totals(baseline - losses))
    scores = {**outcome.scores, "temperature": folds.mean(baseline), "blend": folds.mean(losses)}
    names = dict.fromkeys(["temperature", *scores])
    fields: dict[str, Any] = {
        "folds": folds.count,
        "held_out_nll": {name: scores[name] for name in names if math.isfinite(scores[name])},
    }
    notes = []
    if outcome.shares.get("temperature") == 1:
        notes.append("Nothing gained enough on held-out folds, so this is temperature scaling.")
    else:
        fields |= {
            "method": "blend" if report.requested == "auto" else report.requested,
            "keeps_order": outcome.keeps_order,
            "converged": outcome.converged,
            "weights": outcome.shares,
            "gain": float(gain.mean),
            "gain_interval": (float(gain.at_least()), float(gain.at_least(-1))),
            "settings": outcome.settings,
        }
        notes += [_NOT_CONVERGED] * (not outcome.converged)
    if outcome.keeps_order and problem.settings.keep_predictions is not False:
        notes += advise_on_bias(problem, folds, outcome)
    report = dataclasses.replace(report, notes=tuple(notes), **fields)
    return with_grades(report, problem, view, outcome.outputs)
