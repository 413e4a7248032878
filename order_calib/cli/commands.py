"""What each command does. Each returns its result for --json, and as text."""

import argparse
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from order_calib import files, storage
from order_calib.cli import check, data
from order_calib.cli.data import Split
from order_calib.metrics import Accumulator

Result = tuple[dict[str, Any], str]

_HELD_OUT_SHARE = 5
_FEWEST_TO_SPLIT = 10
_METRICS = ("nll", "brier", "ece", "accuracy")


def run_fit(args: argparse.Namespace) -> Result:
    _check_outputs(args, args.output, args.plot)
    if (
        args.output.is_file()
        and args.output.stat().st_size
        and not storage.is_calibrator(args.output)
    ):
        raise FileExistsError(
            f"{args.output} exists and is not a calibrator. Remove it, or choose another name."
        )
    splits = _read(args)
    split = splits.get("") or splits.get("val")
    if split is None:
        raise ValueError(
            f"{args.data} has only a test split. To fit, it needs logits or val_logits."
        )
    labels, probabilities = _labels(args, split), args.probabilities or split.probabilities

    def fit(weights: Tensor | None) -> oc.Calibrator:
        options = {name: getattr(args, name) for name in ("method", "dim", "ignore_index", "seed")}
        return oc.fit(
            split.scores, labels, sample_weight=weights, probabilities=probabilities, **options
        )

    calibrator = fit(split.weights)
    totals, scored = {}, "There are too few rows to hold any out, so nothing was scored."
    if "test" in splits and splits["test"].labels is not None:
        totals, scored = (
            _score(args, calibrator, splits["test"]),
            "Scored on the file's test split.",
        )
    elif (held := _hold_out(args, split, labels)) is not None:
        weights = (
            torch.ones(labels.shape)
            if split.weights is None
            else split.weights.reshape(labels.shape)
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first fit has given them
            trial = fit(weights * ~held)
        totals = _score(args, trial, Split(split.scores, labels, weights * held, probabilities))
        scored = "Scored on a fifth of the rows, by a fit on the rest. The saved one saw them all."

    _plot(args, totals)
    oc.save(calibrator, args.output)
    assert calibrator.report is not None
    table, text = _table(totals)
    result = {
        "output": str(args.output),
        "report": calibrator.report.to_dict(),
        "scored": scored,
        **table,
    }
    return result, f"{calibrator.report}\n\n{text}{scored}\nSaved {args.output}."


def run_apply(args: argparse.Namespace) -> Result:
    _check_outputs(args, args.output)
    if args.output.suffix.lower() not in data.WRITABLE:
        raise ValueError(f"The output must end in one of {data.WRITABLE}, and it is {args.output}.")
    calibrator, split = _calibrator_and_split(args)
    out = calibrator.predict_proba(split.scores) if args.proba else calibrator(split.scores)
    rows = out if calibrator.binary else out.select(calibrator.dim, 0)
    # Scoring refuses a row that cannot be calibrated, which would be written as NaN.
    checker = Accumulator(dim=calibrator.dim, probabilities=calibrator.probabilities)
    checker.update(split.scores, torch.zeros(rows.shape))
    name = "probs" if args.proba else "logits"
    with files.replacing(args.output) as draft:
        data.write(draft, name, out, split.labels)
    result = {"output": str(args.output), "holds": name, "shape": list(out.shape)}
    return result, f"Wrote calibrated {name} of shape {tuple(out.shape)} to {args.output}."


def run_evaluate(args: argparse.Namespace) -> Result:
    _check_outputs(args, args.plot)
    totals = _score(args, *_calibrator_and_split(args))
    _plot(args, totals)
    table, text = _table(totals)
    return table, text.rstrip()


def run_check(args: argparse.Namespace) -> Result:
    result = check.run_check()
    return result, check.describe(result)


def _read(args: argparse.Namespace) -> dict[str, Split]:
    return data.read(args.data, args.labels, args.label_column, args.ignore_column)


def _labels(args: argparse.Namespace, split: Split) -> Tensor:
    if split.labels is None:
        raise ValueError(
            f"{args.data} has no labels. Name a file of them after it, or for CSV, a column with "
            "--label-column."
        )
    return split.labels


def _calibrator_and_split(args: argparse.Namespace) -> tuple[oc.Calibrator, Split]:
    calibrator, splits = oc.load(args.calibrator), _read(args)
    if not isinstance(calibrator, oc.Calibrator):
        raise ValueError(
            f"{args.calibrator} holds a bare {type(calibrator).__name__}, and not a result of fit."
        )
    split = splits.get("test") or next(iter(splits.values()))
    if split.probabilities and not calibrator.probabilities:
        raise ValueError(f"{args.calibrator} takes logits, and {args.data} holds probabilities.")
    return calibrator, split


def _check_outputs(args: argparse.Namespace, *outputs: Path | None) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    used = [
        path for name in ("data", "labels", "calibrator") if (path := getattr(args, name, None))
    ]
    for output in filter(None, outputs):
        files.check_writable(output)
        for other in used:
            if output.resolve() == other.resolve() or (
                output.exists() and other.exists() and output.samefile(other)
            ):
                raise ValueError(
                    f"{output} is named twice, and would be overwritten. Choose another name."
                )
        used.append(output)
    if getattr(args, "plot", None):
        oc.plots.new_figure(1, 1)
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, and it is {args.plot}.")


def _hold_out(args: argparse.Namespace, split: Split, labels: Tensor) -> Tensor | None:
    """Marks a fifth of the first axis, so that one image's pixels stay together."""
    counted = labels.double() != args.ignore_index
    if split.weights is not None:
        counted &= split.weights.reshape(labels.shape) > 0
    by_example = (
        counted.reshape(len(labels), -1)
        if labels.ndim and len(labels) >= _FEWEST_TO_SPLIT
        else counted.reshape(-1, 1)
    )
    examples = by_example.any(1).nonzero()[:, 0]
    if len(examples) < _FEWEST_TO_SPLIT:
        return None
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(args.seed))
    held = torch.zeros_like(by_example).index_fill(0, examples[order[::_HELD_OUT_SHARE]], True)
    return held.reshape(labels.shape)


def _score(
    args: argparse.Namespace, calibrator: oc.Calibrator, split: Split
) -> dict[str, Accumulator]:
    labels, options = (
        _labels(args, split),
        {"dim": calibrator.dim, "ignore_index": args.ignore_index},
    )
    after = calibrator(split.scores)
    before = Accumulator(probabilities=calibrator.probabilities, **options)
    return {
        "Before": before.update(split.scores, labels, split.weights),
        "After": Accumulator(**options).update(after, labels, split.weights),
    }


def _table(totals: dict[str, Accumulator]) -> tuple[dict[str, Any], str]:
    table, text = (
        {},
        f"{'':8}{'NLL':>10}{'Brier':>10}{'ECE':>9}{'accuracy':>10}\n" if totals else "",
    )
    for title, total in totals.items():
        values = [getattr(total, name)() for name in _METRICS]
        # JSON has no infinity, which is the NLL of a label with probability 0.
        table[title.lower()] = {
            k: v if math.isfinite(v) else None for k, v in zip(_METRICS, values, strict=True)
        }
        text += "{:8}{:10.5f}{:10.5f}{:9.2%}{:10.2%}\n".format(title, *values)
    return table, text


def _plot(args: argparse.Namespace, totals: dict[str, Accumulator]) -> None:
    if args.plot is None:
        return
    if not totals:
        raise ValueError("There are too few rows to hold any out for --plot.")
    with files.replacing(args.plot) as draft:
        oc.plots.reliability_of(totals).savefig(draft)
