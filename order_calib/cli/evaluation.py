"""The table and the plot of `fit` and `evaluate`."""

import dataclasses
from argparse import Namespace
from typing import Any

import torch

import order_calib as oc
from order_calib.cli.split import Split
from order_calib.data.description import Description
from order_calib.data.independence.examples import examples_of
from order_calib.data.independence.folds import deal
from order_calib.data.reader import Batch
from order_calib.reference.curve import LEAST_PROBABILITY, log_odds
from order_calib.storage import writing

Result = tuple[dict[str, Any], str]

_FOLDS, _FEWEST_TO_SPLIT = 5, 10


def hold_out(split: Split, reading: dict[str, Any], seed: int) -> list[Split]:
    """Four fifths of the independent examples and the other fifth, told apart by their weights."""
    batch = Batch(Description(**reading), split.scores, split.labels, *split.weighting().values())
    examples = examples_of(batch)
    if examples.total < _FEWEST_TO_SPLIT:
        return []
    blocks, folds = deal(examples, _FOLDS, torch.Generator().manual_seed(seed))
    places = torch.cat([chunk.numbers for chunk in batch.chunks()])
    own = torch.cat([chunk.weights for chunk in batch.chunks()])
    weights, groups = own.new_zeros(2, batch.shape.numel()), blocks.new_zeros(batch.shape.numel())
    weights[(folds[blocks] == 0).long(), places], groups[places] = own, blocks
    # A part of the rows may not show what joins them, so each part is told.
    arrays = split.arrays | ({"groups": groups.view(batch.shape)} if examples.joined_by else {})
    parts = (arrays | {"sample_weight": part.view(batch.shape)} for part in weights)
    return [dataclasses.replace(split, arrays=part) for part in parts]


def evaluate(args: Namespace, calibrator: oc.Calibrator, split: Split) -> Result:
    """Compares the scores with temperature scaling and the calibrator."""
    outputs = {"Before": split.scores}
    if calibrator.report is not None:
        x = split.scores.to(torch.promote_types(split.scores.dtype, torch.float32))
        if calibrator.probabilities:
            alone = calibrator.binary or calibrator.multilabel
            x = log_odds(x) if alone else x.clamp(min=LEAST_PROBABILITY).log()
        outputs["Temperature"] = x / calibrator.report.temperature
    outputs["After"] = calibrator(split.scores)
    kinds = dict.fromkeys(outputs, False) | {"Before": calibrator.probabilities}
    reading = {"probabilities": kinds, "multilabel": calibrator.multilabel, "dim": calibrator.dim}
    return _compare(args, outputs, split, reading | {"ignore_index": args.ignore_index})


def audit(args: Namespace, split: Split, reading: dict[str, Any]) -> Result:
    """Holds the ECE of the raw scores against what chance alone would give them."""
    result, table = _compare(args, {"Before": split.scores}, split, reading)
    found = result["comparison"]["metrics"]["Before"]
    ece, floor = found["ece"]["value"], found["ece_if_calibrated"]["high"]
    if "auroc" in found and (found["auroc"]["value"] <= 0.5 or found["auroc"]["low"] <= 0.5):
        verdict = "By its AUROC the score may be no better than chance, which no calibration mends."
        return result | {"likely_to_help": False}, f"{table}\n\n{verdict} Check it and the labels."
    likely, where = ("is likely", "above") if ece > floor else ("is not likely", "within")
    chance = f"the {floor:.2%} that perfect probabilities can show by chance on these rows"
    verdict = f"Calibration {likely} to help: the ECE of {ece:.2%} is {where} {chance}."
    return result | {"likely_to_help": ece > floor}, f"{table}\n\n{verdict}"


def _compare(args: Namespace, outputs: dict, split: Split, reading: dict[str, Any]) -> Result:
    options = reading | split.weighting()
    comparison = oc.metrics.compare(outputs, split.labels, by=split.arrays.get("by"), **options)
    if args.plot is not None:
        with writing.replacing(args.plot) as draft:
            oc.plots.reliability(outputs, split.labels, **options).savefig(draft)
    metrics = comparison.metrics.items()
    values = {name.lower(): {m: e.value for m, e in own.items()} for name, own in metrics}
    return values | {"comparison": comparison.to_dict()}, str(comparison)
