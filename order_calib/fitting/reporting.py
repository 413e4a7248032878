"""Writes a fit's report."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from order_calib.data.independence.examples import Examples
from order_calib.fitting.bias import Bias
from order_calib.fitting.method import Method, start_share
from order_calib.fitting.shrink import Mixture
from order_calib.maps.report import Report

# A bias is worth a note if it saves this share of the NLL, and so many times what chance does.
_WORTH_SAYING = 0.015
_BEYOND_CHANCE = 3
_NOT_CONVERGED = (
    "Training ran out of steps, so more of the gain may be left to find. The held-out figures are "
    "those of this result, which is safe to use. Try another seed, or a simpler model: a larger "
    "penalty, smaller hidden layers, or method='oi'."
)
_FEW_EXAMPLES = (
    "The rows come from only a few images or sequences, so the gain is known only for more of "
    "those. Fit on ten or more to learn what holds for others."
)


def write_report(
    method: Method, mixture: Mixture, keeps_order: bool, examples: Examples, notes: list[str]
) -> Report:
    problem = method.problem
    folds = method.folds
    view = method.view
    outputs = {
        "raw": view.scaled(1 / problem.slope),
        "temperature": view.scaled(1),
        "result": mixture.outputs,
    }
    grades = {name: view.grades(own, folds.weights) for name, own in outputs.items()}
    baseline = view.losses(outputs["temperature"])
    losses = view.losses(mixture.outputs)
    starts_plainly = method.start_name == "temperature"
    fields: dict[str, Any] = {"method": "temperature"}
    if mixture.parts or not starts_plainly:
        scores = {
            "temperature": folds.mean(baseline),
            method.start_name: folds.mean(view.losses(method.start)),
            **{candidate.name: candidate.loss for _, candidate in mixture.parts},
            "blend": folds.mean(losses),
        }
        # JSON has no infinity.
        fields["held_out_nll"] = {name: nll for name, nll in scores.items() if nll < math.inf}
        fields["folds"] = folds.count
    if mixture.used or not starts_plainly:
        gain, margin = map(float, folds.mean_and_margin(folds.by_block(baseline - losses)))
        shares = {candidate.name: share for share, candidate in mixture.parts}
        fields |= {
            "method": "blend" if problem.options.method == "auto" else problem.options.method,
            "converged": all(candidate.converged for _, candidate in mixture.used),
            "weights": {method.start_name: start_share(mixture.parts), **shares},
            "gain": gain,
            "gain_interval": (gain - margin, gain + margin),
            "settings": {k: v for _, used in mixture.used for k, v in used.settings.items()},
        }
        if not fields["converged"]:
            notes.append(_NOT_CONVERGED)
    elif mixture.parts:
        notes.append("Nothing gained enough on held-out folds, so this is temperature scaling.")
    return Report(
        requested=problem.options.method,
        rows=len(losses),
        num_classes=problem.num_classes,
        temperature=1 / problem.slope,
        keeps_order=keeps_order,
        notes=tuple(notes),
        examples=examples.total,
        metrics={name: row for name, row in grades.items() if math.isfinite(sum(row.values()))},
        **fields,
    )


def notes_on_examples(examples: Examples, grouped_by: str | None) -> list[str]:
    if not examples.joined_by:
        return []
    worth = min(float(examples.worth.sum()), len(examples.worth))
    note = (
        f"Rows belong together by {' and '.join(examples.joined_by)}, and count for "
        f"{worth:.0f} independent ones. Folds and errors go by example."
    )
    return [note, _FEW_EXAMPLES] if grouped_by and grouped_by not in examples.joined_by else [note]


def notes_on_bias(bias: Bias, names: Sequence[str] | None, keeps_order: bool) -> list[str]:
    noise = math.sqrt(bias.bias.numel() / 2)  # the spread of the saving if there is no bias
    if bias.saving < max(_WORTH_SAYING * bias.loss, _BEYOND_CHANCE * noise):
        return []
    shares = functional.normalize(torch.stack([bias.labelled, bias.predicted]), p=1, dim=2)
    # Those of each class, or for many labels, of each label's positives.
    labelled, predicted = shares[:, 0] if len(bias.bias) == 1 else shares[:, :, 1]
    worst = int(((labelled - predicted).square() / (labelled + predicted)).nan_to_num(0).argmax())
    repair = "this calibrator repairs that"
    if not labelled[worst]:
        repair = "no fit repairs that for a class with no label, but adapt can rule it out"
    elif keeps_order:
        repair = (
            f"keep_predictions=False repairs that, and should lower the NLL by "
            f"{bias.saving / bias.loss:.0%} or more, but it changes predictions"
        )
    return [
        f"The labels' proportions are far from the mean prediction: class "
        f"{names[worst] if names else worst} has {labelled[worst]:.1%} of the labels and "
        f"{predicted[worst]:.1%} of the probability. Either the classifier is biased toward some "
        f"classes: {repair}. Or these rows have other proportions than those to be served: then "
        "fit on rows like those, weight them with sample_weight, or use order_calib.adapt."
    ]
