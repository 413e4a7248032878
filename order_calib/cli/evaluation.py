"""The table and the plot of `fit` and `evaluate`."""

import argparse
import dataclasses
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from order_calib import files
from order_calib.cli.split import Split
from order_calib.independence.examples import examples_of
from order_calib.independence.folds import deal
from order_calib.labelled import Batch
from order_calib.reference.curve import LEAST_PROBABILITY

_HELD_OUT_SHARE = 5
_FEWEST_TO_SPLIT = 10


def hold_out(split: Split, reading: dict[str, Any], seed: int) -> tuple[Split, Split] | None:
    """Four fifths of the independent examples and the other fifth, told apart by their weights."""
    batch = Batch(split.scores, split.labels, split.weights, split.groups, **reading)
    examples = examples_of(batch)
    if examples.total < _FEWEST_TO_SPLIT:
        return None
    blocks, folds = deal(examples, _HELD_OUT_SHARE, torch.Generator().manual_seed(seed))
    held = folds[blocks] == 0
    places, weights = map(
        torch.cat, zip(*((c.numbers, c.weights) for c in batch.chunks()), strict=True)
    )

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(batch.shape.numel()).index_copy(0, places, values).view(batch.shape)

    # A part of the rows may not show what joins them, so each part is told.
    groups = spread(blocks) if examples.joined_by else split.groups
    rest, fifth = (
        dataclasses.replace(split, weights=spread(weights * rows), groups=groups)
        for rows in (~held, held)
    )
    return rest, fifth


def evaluate(
    args: argparse.Namespace, calibrator: oc.Calibrator, split: Split
) -> tuple[dict[str, Any], str]:
    """Compares the scores with temperature scaling and the calibrator, and draws any plot."""
    outputs = {"Before": split.scores}
    if calibrator.report is not None:
        outputs["Temperature"] = _logits(calibrator, split.scores) / calibrator.report.temperature
    outputs["After"] = calibrator(split.scores)
    options = {
        "groups": split.groups,
        "sample_weight": split.weights,
        "probabilities": dict.fromkeys(outputs, False) | {"Before": calibrator.probabilities},
        "multilabel": calibrator.multilabel,
        "dim": calibrator.dim,
        "ignore_index": args.ignore_index,
    }
    comparison = oc.metrics.compare(outputs, split.labels, **options)
    if args.plot is not None:
        with files.replacing(args.plot) as draft:
            oc.plots.reliability(outputs, split.labels, **options).savefig(draft)
    values = {
        name.lower(): {metric: estimate.value for metric, estimate in own.items()}
        for name, own in comparison.metrics.items()
    }
    return values | {"comparison": comparison.to_dict()}, str(comparison)


def _logits(calibrator: oc.Calibrator, scores: Tensor) -> Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if not calibrator.probabilities:
        return scores
    logs = scores.clamp(min=LEAST_PROBABILITY).log()
    alone = calibrator.binary or calibrator.multilabel
    return logs - (1 - scores).clamp(min=LEAST_PROBABILITY).log() if alone else logs
