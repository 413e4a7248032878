"""What each command does. Each returns its result for --json, and as text."""

import csv
import warnings
from argparse import Namespace
from typing import Any

import order_calib as oc
from order_calib import storage
from order_calib.cli import archives, data, evaluation, names
from order_calib.cli.evaluation import Result
from order_calib.cli.split import Request, Split
from order_calib.data.description import Description
from order_calib.data.errors import InputError
from order_calib.data.reader import Batch
from order_calib.data.resemblance import is_distribution
from order_calib.storage import writing

# The classes of one score are named after its column, so that it can be found again.
_NEGATIVE = "not "
_PERCENTAGES = "Divide percentages by 100."


def run_fit(args: Namespace) -> Result:
    exists = args.output.is_file() and args.output.stat().st_size
    if exists and not storage.is_calibrator(args.output):
        raise FileExistsError(f"{args.output} exists and is not a calibrator. Choose another name.")
    splits = data.read(args.data, _request(args))
    split, test = splits.get("") or splits.get("val"), splits.get("test")
    if split is None:
        raise ValueError(f"{args.data} has only a test split. To fit, it needs val_logits.")
    reading, classes = _reading(args, split), split.class_names
    if not classes and split.table and split.table.has_header:
        classes = _NEGATIVE + split.read_as["scores"][0], split.read_as["scores"][0]
    options = {name: vars(args)[name] for name in ("method", "keep_predictions", "max_rows")}
    options |= reading | {"seed": args.seed, "class_names": classes}
    with split.naming_rows():
        calibrator = oc.fit(split.scores, split.labels, **split.weighting(), **options)
    table: dict[str, Any] = {}
    text, scored = "", "There are too few independent rows to hold any out, so nothing was scored."
    if test is not None and test.labels is not None:
        _check_kind(test, reading, f"They must be of the same kind as {split.listed('scores')}.")
        table, text = evaluation.evaluate(args, calibrator, test)
        scored = "Scored on the file's test split."
    elif parts := evaluation.hold_out(split, reading, args.seed):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first fit has given them
            on_the_rest = oc.fit(split.scores, split.labels, **parts[0].weighting(), **options)
        table, text = evaluation.evaluate(args, on_the_rest, parts[1])
        scored = "Scored on a fifth of the rows, by a fit on the rest. The saved one saw them all."
    elif args.plot is not None:
        raise ValueError("There are too few independent rows to hold any out for --plot.")
    oc.save(calibrator, args.output)
    assert calibrator.report is not None
    table |= {"output": str(args.output), "report": calibrator.report.to_dict(), "scored": scored}
    return _shown(split, table, str(calibrator.report), text, f"{scored}\nSaved {args.output}.")


def run_apply(args: Namespace) -> Result:
    if not names.table_format(args.output) and args.output.suffix not in (".npy", ".npz"):
        raise ValueError(f"{args.output} must end in .npy, .npz, .csv, .tsv or .parquet.")
    calibrator, split = _calibrator_and_split(args, scored=False)
    out = calibrator.predict_proba(split.scores) if args.proba else calibrator(split.scores)
    name = "probs" if args.proba else "logits"
    data.write(args.output, out.detach().numpy(), name, split)
    result = {"output": str(args.output), "holds": name, "shape": list(out.shape)}
    return _shown(split, result, f"Wrote calibrated {name} to {args.output}.")


def run_evaluate(args: Namespace) -> Result:
    first = args.calibrator
    is_data = first and (names.table_format(first) or first.suffix.lower() in archives.SUFFIXES)
    if is_data and not (args.labels or storage.is_calibrator(first)):
        args.calibrator, args.data, args.labels = None, first, args.data
    if args.calibrator:
        calibrator, split = _calibrator_and_split(args, scored=True)
        return _shown(split, *evaluation.evaluate(args, calibrator, split))
    *_, split = data.read(args.data, _request(args)).values()
    return _shown(split, *evaluation.audit(args, split, _reading(args, split)))


def run_export(args: Namespace) -> Result:
    if args.output.suffix.lower() != ".onnx":
        raise ValueError(f"{args.output} must end in .onnx.")
    oc.export_onnx(oc.load(args.calibrator), args.output)
    return {"output": str(args.output)}, f"Wrote {args.output}, which agrees in onnxruntime."


def _shown(split: Split, result: dict[str, Any], *paragraphs: str) -> Result:
    """Adds what was read as what."""
    read = {role: found for role, found in split.read_as.items() if found}
    lines = [f"{role + ':':13}{split.listed(role)}" for role in read]
    text = "\n  ".join([f"Read {split.path}:", *lines, *split.notes])
    read = {role.replace(" ", "_"): found for role, found in read.items()} | {"notes": split.notes}
    return result | {"read": read}, "\n\n".join(filter(None, [text, *paragraphs]))


def _request(args: Namespace, **known: Any) -> Request:
    columns = {role: wanted for role in names.OPTIONS if (wanted := vars(args).get(f"as {role}"))}
    options = {name: value for name, value in vars(args).items() if name in vars(Request())}
    if args.class_names:
        options["class_names"] = [name.strip() for name in next(csv.reader([args.class_names]))]
    return Request(**options | known, columns=columns)


def _reading(args: Namespace, split: Split) -> dict[str, Any]:
    """How to take the scores, where no calibrator says so."""
    reading = {k: vars(args)[k] for k in ("dim", "ignore_index", "multilabel", "probabilities")}
    if split.probabilities and args.probabilities is None:
        reading["probabilities"] = True
    way = "For logits, pass --logits. Of several models' columns, name one with --score-columns."
    unsaid = "Say which they are with --probabilities or --logits."
    _check_kind(split, reading, way if reading["probabilities"] else unsaid)
    return reading


def _calibrator_and_split(args: Namespace, scored: bool) -> tuple[oc.Calibrator, Split]:
    if not isinstance(calibrator := oc.load(args.calibrator), oc.Calibrator):
        raise ValueError(f"{args.calibrator} is a bare {type(calibrator).__name__}, and no fit.")
    reading: dict[str, Any] = {"dim": calibrator.dim, "multilabel": calibrator.multilabel}
    classes = calibrator.class_names or ()
    width = 1 if calibrator.binary else calibrator.num_classes
    request = _request(args, **reading, scored=scored, known_width=width, known_columns=classes)
    if calibrator.binary and classes:
        is_column = classes[0] == _NEGATIVE + classes[1]
        request.known_columns = classes[1:] if is_column else ()
        request.class_names = request.class_names or (None if is_column else classes)
    *_, split = data.read(args.data, request).values()
    if args.probabilities not in (None, calibrator.probabilities):
        raise ValueError(f"{args.calibrator} was fitted on the other of logits and probabilities.")
    reading["probabilities"] = calibrator.probabilities or args.probabilities
    reading |= {"ignore_index": request.ignore_index} if scored else {}
    takes = "probabilities" if calibrator.probabilities else "logits. If these are, pass --logits"
    _check_kind(split, reading, f"{args.calibrator} takes {takes}.")
    # The kind is settled, perhaps by --logits, so the calibrator need not check it again.
    split.probabilities, calibrator.lookalike_share = calibrator.probabilities, None
    return calibrator, split


def _check_kind(split: Split, reading: dict[str, Any], advice: str) -> None:
    """Refuses rows that cannot be calibrated, and scores of another kind than `reading` says."""
    said, what = reading["probabilities"], f"{split.listed('scores')} in {split.path}"
    if split.labels is not None:
        batch = Batch(
            Description(**reading), split.scores, split.labels, split.arrays.get("sample_weight")
        )
    elif "ignore_index" in reading:
        raise ValueError(f"{split.path} has no labels. Name a file of them after it.")
    else:
        batch = Batch(Description(**reading), split.scores)
    if split.probabilities and said is None:
        raise ValueError(f"{what} holds probabilities, by its name. {advice}")
    try:
        with split.naming_rows():
            batch.judged()
    except InputError as error:
        if error.option != "probabilities":
            raise
        fault = str(error).replace("For logits, leave out probabilities=True.", _PERCENTAGES)
        fault = fault if said else f"The scores {what} look like probabilities."
        raise ValueError(f"{fault} {advice}") from None
    in_percent = (is_distribution(chunk.scores / 100).all() for chunk in batch.chunks())
    if said is None and not batch.lone_scores and all(in_percent):
        raise ValueError(f"Each row of {what} adds up to 100. {_PERCENTAGES} {advice}")


def check_outputs(args: Namespace) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    used = [path for name in ("data", "labels", "calibrator") if (path := vars(args).get(name))]
    for output in filter(None, map(vars(args).get, ("output", "plot"))):
        for other in used:
            is_link = output.exists() and other.exists() and output.samefile(other)
            if is_link or output.resolve().is_relative_to(other.resolve()):
                raise ValueError(f"{other} would be overwritten. Choose another name for {output}.")
        writing.check_writable(output)
        used.append(output)
    if vars(args).get("plot"):
        oc.plots.new_figure(1, 1)
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, and it is {args.plot}.")
