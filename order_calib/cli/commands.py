"""What each command does. Each returns its result for --json, and as text."""

import argparse
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import order_calib as oc
from order_calib import files, storage
from order_calib.cli import check, data, evaluation
from order_calib.cli.split import Request, Split
from order_calib.labelled import Batch
from order_calib.metrics import scoring
from order_calib.resemblance import Resemblance

Result = tuple[dict[str, Any], str]

# The classes of one score are named after its column, so that it can be found again.
_NEGATIVE = "not "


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
    splits = data.read(args.data, _request(args))
    split, test = splits.get("") or splits.get("val"), splits.get("test")
    if split is None:
        raise ValueError(
            f"{args.data} has only a test split. To fit, it needs logits or val_logits."
        )
    _need_labels(split)
    test = test if test is not None and test.labels is not None else None
    reading = {name: getattr(args, name) for name in ("dim", "ignore_index", "multilabel")}
    reading["probabilities"] = split.probabilities or args.probabilities
    if test is not None:
        _check_kind(test, reading, f"{split.read_as['scores'][0]} would fit a calibrator that")

    options = {name: getattr(args, name) for name in ("method", "keep_predictions", "max_rows")}
    options |= reading | {"seed": args.seed, "class_names": _class_names(split)}

    def fit(rows: Split) -> oc.Calibrator:
        return oc.fit(
            rows.scores, rows.labels, sample_weight=rows.weights, groups=rows.groups, **options
        )

    with split.naming_rows():
        calibrator = fit(split)
    table: dict[str, Any] = {}
    text, scored = "", "There are too few independent rows to hold any out, so nothing was scored."
    if test is not None:
        table, text = evaluation.evaluate(args, calibrator, test)
        scored = "Scored on the file's test split."
    elif parts := evaluation.hold_out(split, reading, args.seed):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first fit has given them
            on_the_rest = fit(parts[0])
        table, text = evaluation.evaluate(args, on_the_rest, parts[1])
        scored = "Scored on a fifth of the rows, by a fit on the rest. The saved one saw them all."
    elif args.plot is not None:
        raise ValueError("There are too few independent rows to hold any out for --plot.")

    oc.save(calibrator, args.output)
    assert calibrator.report is not None
    result = {"output": str(args.output), "report": calibrator.report.to_dict(), "scored": scored}
    return _with_reading(
        split, result | table, str(calibrator.report), text, f"{scored}\nSaved {args.output}."
    )


def run_apply(args: argparse.Namespace) -> Result:
    _check_outputs(args, args.output)
    if args.output.suffix.lower() not in data.WRITABLE:
        raise ValueError(f"The output must end in one of {data.WRITABLE}, and it is {args.output}.")
    calibrator, split = _calibrator_and_split(args, scored=False)
    out = calibrator.predict_proba(split.scores) if args.proba else calibrator(split.scores)
    name = "probs" if args.proba else "logits"
    with files.replacing(args.output) as draft:
        data.write(draft, name, out, split, calibrator.class_names)
    result = {"output": str(args.output), "holds": name, "shape": list(out.shape)}
    return _with_reading(
        split, result, f"Wrote calibrated {name} of shape {tuple(out.shape)} to {args.output}."
    )


def run_evaluate(args: argparse.Namespace) -> Result:
    _check_outputs(args, args.plot)
    calibrator, split = _calibrator_and_split(args, scored=True)
    _need_labels(split)
    return _with_reading(split, *evaluation.evaluate(args, calibrator, split))


def run_check(args: argparse.Namespace) -> Result:
    result = check.run_check()
    return result, check.describe(result)


def _with_reading(split: Split, result: dict[str, Any], *paragraphs: str) -> Result:
    read = {role.replace(" ", "_"): found for role, found in split.read_as.items()}
    text = "\n\n".join(filter(None, [split.describe(), *paragraphs]))
    return result | {"read": read | {"notes": split.notes}}, text


def _request(args: argparse.Namespace, **known: Any) -> Request:
    fields = {field.name for field in dataclasses.fields(Request)}
    return Request(**{name: value for name, value in vars(args).items() if name in fields} | known)


def _class_names(split: Split) -> Sequence[str] | None:
    if split.class_names or split.table is None or not split.table.has_header:
        return split.class_names
    column = split.read_as["scores"][0].strip()
    return _NEGATIVE + column, column


def _need_labels(split: Split) -> None:
    if split.labels is None:
        raise ValueError(
            f"{split.path} has no labels. Name a file of them after it, or for a table, a column "
            "with --label-column."
        )


def _calibrator_and_split(args: argparse.Namespace, scored: bool) -> tuple[oc.Calibrator, Split]:
    calibrator = oc.load(args.calibrator)
    if not isinstance(calibrator, oc.Calibrator):
        raise ValueError(
            f"{args.calibrator} holds a bare {type(calibrator).__name__}, and not a result of fit."
        )
    reading: dict[str, Any] = {
        "dim": calibrator.dim,
        "multilabel": calibrator.multilabel,
    }
    classes = calibrator.class_names
    request = _request(args, **reading, scored=scored)
    if not calibrator.binary:
        request.known_columns = classes
    elif classes and classes[0] == _NEGATIVE + classes[1]:
        request.known_columns = classes[1:]
    else:
        request.class_names = request.class_names or classes
    splits = data.read(args.data, request)
    split = splits.get("test") or next(iter(splits.values()))

    width, wanted = split.width(calibrator.dim), 1 if calibrator.binary else calibrator.num_classes
    if width != wanted:
        raise ValueError(
            f"{args.calibrator} takes {'one score a row' if wanted == 1 else f'{wanted} classes'}, "
            f"and {args.data} has {width}: {split.listed('scores')}."
            + " Name the right columns with --score-columns."
            * (split.table is not None)
        )
    if args.probabilities is not None and args.probabilities != calibrator.probabilities:
        raise ValueError(f"{args.calibrator} was fitted on the other of logits and probabilities.")
    reading["probabilities"] = calibrator.probabilities or args.probabilities
    reading["ignore_index"] = request.ignore_index
    _check_kind(split, reading, str(args.calibrator))
    return calibrator, split


def _check_kind(split: Split, reading: dict[str, Any], taker: str) -> None:
    """Refuses rows that cannot be calibrated, and scores of the other kind than `taker` takes."""
    said = reading["probabilities"]
    if split.probabilities and not said:
        raise ValueError(
            f"{taker} takes logits, and {split.listed('scores')} in {split.path} holds "
            "probabilities. Give the same kind of scores to both."
        )
    if split.labels is None:
        batch = scoring.unlabelled(split.scores, reading["dim"], reading["multilabel"], said)
    else:
        batch = Batch(split.scores, split.labels, split.weights, **reading)
    resemblance = Resemblance()
    try:
        with split.naming_rows():
            for chunk in batch.chunks():
                resemblance += batch.resemblance(chunk)
    except ValueError as error:
        fault, way_out, _ = str(error).partition(" For logits,")
        if way_out:
            raise ValueError(f"{taker} takes probabilities, and in {fault}") from None
        raise
    try:
        resemblance.check(said)
    except ValueError:
        raise ValueError(
            f"{taker} takes logits, and the scores in {split.path} look like probabilities. Fit "
            "on the same kind of scores, or if these really are logits, pass --logits."
        ) from None


def _check_outputs(args: argparse.Namespace, *outputs: Path | None) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    used = [
        path for name in ("data", "labels", "calibrator") if (path := getattr(args, name, None))
    ]
    for output in filter(None, outputs):
        for other in used:
            if output.resolve() == other.resolve() or (
                output.exists() and other.exists() and output.samefile(other)
            ):
                raise ValueError(
                    f"{output} is named twice, and would be overwritten. Choose another name."
                )
        files.check_writable(output)
        used.append(output)
    if getattr(args, "plot", None):
        oc.plots.new_figure(1, 1)
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, and it is {args.plot}.")
