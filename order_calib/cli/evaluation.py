"""The table and the plot of `fit` and `evaluate`."""

import dataclasses
from typing import Any

import torch

import order_calib as oc
from order_calib.cli.split import Request, Split
from order_calib.data.independence.examples import examples_of
from order_calib.data.independence.folds import deal
from order_calib.data.resemblance import logarithms
from order_calib.reference.curve import log_odds
from order_calib.runtime import checks
from order_calib.storage import writing

# What a command prints: with --json, and without.
Result = tuple[dict[str, Any], str]

_FOLDS = 5
_FEWEST_TO_SPLIT = 10
_AUROC_BY_CHANCE = 0.5


def hold_out(split: Split, request: Request, seed: int) -> list[Split]:
    """Four fifths of the independent examples and the other fifth, told apart by their weights."""
    batch = split.batch(request)
    examples = examples_of(batch)
    if examples.total < _FEWEST_TO_SPLIT:
        return []
    blocks, folds = deal(examples, _FOLDS, torch.Generator().manual_seed(seed))
    _, _, weights, numbers = zip(*batch.chunks(), strict=True)

    def by_row(values: torch.Tensor) -> torch.Tensor:
        """With 0 for the rows that do not count."""
        return values.new_zeros(batch.shape).put(torch.cat(numbers), values)

    # A part of the rows may not show what joins them, so each part is told.
    arrays = split.arrays | {"groups": by_row(blocks)} if examples.joined_by else split.arrays
    is_held = folds[blocks] == 0
    parts = (by_row(torch.cat(weights) * rows) for rows in (~is_held, is_held))
    return [dataclasses.replace(split, arrays=arrays | {"sample_weight": part}) for part in parts]


def evaluate(calibrator: oc.Calibrator, split: Split, request: Request) -> Result:
    """Compares the scores with temperature scaling and the calibrator."""
    outputs = {}
    if calibrator.report is not None:
        x = split.scores.to(checks.result_type(split.scores))
        if calibrator.probabilities:
            x = log_odds(x) if calibrator.lone_scores else logarithms(x)
        outputs["Temperature"] = x / calibrator.report.temperature
    outputs["After"] = calibrator(split.scores)
    return _compare(outputs, split, request)


def audit(split: Split, request: Request) -> Result:
    """Holds the ECE of the raw scores against what chance alone would give them."""
    result, table = _compare({}, split, request)
    found = result["comparison"]["metrics"]["Before"]
    ece = found["ece"]["value"]
    by_chance = found["ece_if_calibrated"]["high"]
    chance = f"the {by_chance:.2%} that perfect probabilities can show by chance on these rows"
    helps = False
    auroc = found.get("auroc")
    if auroc and min(auroc["value"], auroc["low"]) <= _AUROC_BY_CHANCE:
        verdict = (
            "By its AUROC the score may be no better than chance, which no calibration mends. "
            "Check it and the labels."
        )
    elif ece > by_chance:
        helps = True
        verdict = f"Calibration is likely to help: the ECE of {ece:.2%} is above {chance}."
    else:
        verdict = f"Calibration is not likely to help: the ECE of {ece:.2%} is within {chance}."
    return result | {"likely_to_help": helps}, f"{table}\n\n{verdict}"


def _compare(logits: dict, split: Split, request: Request) -> Result:
    """Compares the split's own scores with some `logits`, which are by name."""
    outputs = {"Before": split.scores} | logits
    keywords = split.keywords(request)
    keywords["probabilities"] = dict.fromkeys(logits, False) | {"Before": request.probabilities}
    segments = split.arrays.get("segments")
    comparison = oc.metrics.compare(outputs, split.labels, by=segments, **keywords)
    if request.plot:
        with writing.replacing(request.plot) as draft:
            oc.plots.reliability(outputs, split.labels, **keywords).savefig(draft)
    values = {
        name.lower(): {metric: estimate.value for metric, estimate in estimates.items()}
        for name, estimates in comparison.metrics.items()
    }
    return values | {"comparison": comparison.to_dict()}, str(comparison)
