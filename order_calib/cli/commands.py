"""What each command does. Each returns its result for --json, and as text."""

import csv
import warnings
from argparse import Namespace
from typing import Any

import order_calib as oc
from order_calib import storage
from order_calib.cli import data, evaluation, names
from order_calib.cli.evaluation import Result
from order_calib.cli.split import Request, Split
from order_calib.data.resemblance import is_distribution
from order_calib.storage import writing

_PERCENTAGES = "Divide percentages by 100."


def run_fit(args: Namespace) -> Result:
    exists = args.output.is_file() and args.output.stat().st_size
    if exists and not storage.is_calibrator(args.output):
        raise FileExistsError(f"{args.output} exists and is not a calibrator. Choose another name.")
    request = _request(args)
    splits = data.read(args.data, request)
    split = splits.get("") or splits.get("val")
    if split is None:
        raise ValueError(f"{args.data} has only a test split. To fit, it needs val_logits.")
    _settle_kind(split, request)

    def fit(rows: Split) -> oc.Calibrator:
        with rows.explaining():
            return oc.fit(
                rows.scores,
                rows.labels,
                method=args.method,
                keep_predictions=args.keep_predictions,
                max_rows=args.max_rows,
                seed=args.seed,
                **rows.keywords(request),
            )

    calibrator = fit(split)
    if calibrator.binary and split.table and split.table.has_header:
        (calibrator.score_column,) = split.read_as["scores"]

    test = splits.get("test")
    if test and test.labels is not None:
        _check(test, request, f"They must be of the same kind as {split.listed('scores')}.")
        result, table = evaluation.evaluate(calibrator, test, request)
        scored = "Scored on the file's test split."
    elif parts := evaluation.hold_out(split, request, args.seed):
        rest, held = parts
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first fit has given them
            on_the_rest = fit(rest)
        result, table = evaluation.evaluate(on_the_rest, held, request)
        scored = "Scored on a fifth of the rows, by a fit on the rest. The saved one saw them all."
    elif args.plot:
        raise ValueError("There are too few independent rows to hold any out for --plot.")
    else:
        result = {}
        table = ""
        scored = "There are too few independent rows to hold any out, so nothing was scored."

    oc.save(calibrator, args.output)
    assert calibrator.report is not None
    result |= {"output": str(args.output), "report": calibrator.report.to_dict(), "scored": scored}
    # The report is written for the library's users, and its notes may name these two keywords.
    report = str(calibrator.report).replace("keep_predictions=False", "--no-keep-predictions")
    report = report.replace("max_rows", "--max-rows")
    return _shown(split, result, report, table, f"{scored}\nSaved {args.output}.")


def run_apply(args: Namespace) -> Result:
    if names.file_format(args.output) not in (".npy", ".npz", ".csv", ".tsv", ".txt", ".parquet"):
        raise ValueError(f"{args.output} must end in .npy, .npz, .csv, .tsv or .parquet.")
    request = _request(args)
    request.scored = False
    calibrator, split = _calibrator_and_split(args, request)
    out = calibrator.predict_proba(split.scores) if args.proba else calibrator(split.scores)
    name = "probs" if args.proba else "logits"
    data.write(args.output, out.detach().numpy(), name, split)
    result = {"output": str(args.output), "holds": name, "shape": out.shape}
    return _shown(split, result, f"Wrote calibrated {name} to {args.output}.")


def run_evaluate(args: Namespace) -> Result:
    # Two files are a calibrator and its data, or else scores and their labels.
    first = args.calibrator
    is_data = first and names.file_format(first) in names.ARCHIVES + names.TABLES
    if is_data and not (args.labels or storage.is_calibrator(first)):
        args.calibrator, args.data, args.labels = None, first, args.data
    request = _request(args)
    if args.calibrator:
        calibrator, split = _calibrator_and_split(args, request)
        return _shown(split, *evaluation.evaluate(calibrator, split, request))
    *_, split = data.read(args.data, request).values()
    _settle_kind(split, request)
    return _shown(split, *evaluation.audit(split, request))


def run_export(args: Namespace) -> Result:
    if names.file_format(args.output) != ".onnx":
        raise ValueError(f"{args.output} must end in .onnx.")
    oc.export_onnx(oc.load(args.calibrator), args.output)
    return {"output": str(args.output)}, f"Wrote {args.output}, which agrees in onnxruntime."


def _shown(split: Split, result: dict[str, Any], *paragraphs: str) -> Result:
    """Adds what was read as what."""
    lines = [f"Read {split.path}:"]
    result["read"] = {"notes": split.notes}
    for role, found in split.read_as.items():
        if found:
            lines.append(f"{role + ':':13}{names.listed(found)}")
            result["read"][role.replace(" ", "_")] = found
    return result, "\n\n".join(filter(None, ["\n  ".join(lines + split.notes), *paragraphs]))


def _request(args: Namespace) -> Request:
    columns = {role: wanted for role in names.OPTIONS if (wanted := vars(args).get(f"as {role}"))}
    options = {name: value for name, value in vars(args).items() if name in vars(Request())}
    if args.class_names:
        options["class_names"] = [name.strip() for name in next(csv.reader([args.class_names]))]
    return Request(columns=columns, **options)


def _settle_kind(split: Split, request: Request) -> None:
    """Where there is no calibrator, an option or the scores' names say what they are."""
    if request.probabilities is None and (split.probabilities or _has_logarithms(split, request)):
        request.probabilities = True
    if request.probabilities:
        advice = (
            "For logits, pass --logits. Of several models' columns, name one with --score-columns."
        )
    else:
        advice = "Say which they are with --probabilities or --logits."
    _check(split, request, advice)


def _calibrator_and_split(args: Namespace, request: Request) -> tuple[oc.Calibrator, Split]:
    """Reads the scores as the calibrator takes them, and adds that to `request`."""
    calibrator = oc.load(args.calibrator)
    if not isinstance(calibrator, oc.Calibrator):
        raise ValueError(f"{args.calibrator} is a bare {type(calibrator).__name__}, and no fit.")
    if request.probabilities not in (None, calibrator.probabilities):
        raise ValueError(f"{args.calibrator} was fitted on the other of logits and probabilities.")
    request.probabilities = calibrator.probabilities or request.probabilities
    request.dim = calibrator.dim
    request.multilabel = calibrator.multilabel
    if calibrator.binary:
        request.known_width = 1
        request.known_columns = [] if calibrator.score_column is None else [calibrator.score_column]
        request.class_names = request.class_names or calibrator.class_names
    else:
        request.known_width = calibrator.num_classes
        request.known_columns = calibrator.class_names or ()
    *_, split = data.read(args.data, request).values()
    takes = "probabilities" if calibrator.probabilities else "logits. If these are, pass --logits"
    _check(split, request, f"{args.calibrator} takes {takes}.")
    # The kind is settled, perhaps by --logits, so the calibrator need not check it again.
    calibrator.lookalike_share = None
    split.probabilities = calibrator.probabilities
    return calibrator, split


def _has_logarithms(split: Split, request: Request) -> bool:
    """Among classes, log-probabilities are logits. One that stands alone is no log-odds."""
    stand_alone = request.multilabel or split.width(request.dim) == 1
    return stand_alone and all(map(names.says_log_probabilities, split.read_as["scores"]))


def _check(split: Split, request: Request, advice: str) -> None:
    """Refuses rows that cannot be calibrated, and scores of another kind than `request` says."""
    what = f"{split.listed('scores')} in {split.path}"
    is_unsaid = request.probabilities is None
    if is_unsaid and split.probabilities:
        raise ValueError(f"{what} holds probabilities, by its name. {advice}")
    if request.probabilities and _has_logarithms(split, request):
        split.scores = split.scores.exp()
        split.notes.append("The scores are logarithms of probabilities, by their name.")
        advice = f"{what} is read as their logarithms, by its name. {advice}"
    elif request.probabilities:
        advice = f"{_PERCENTAGES} Take the exponential of logarithms. {advice}"
    with split.explaining(probabilities=advice):
        batch = split.batch(request).judged()
    in_percent = (is_distribution(chunk.scores / 100).all() for chunk in batch.chunks())
    if is_unsaid and not batch.lone_scores and all(in_percent):
        raise ValueError(f"Each row of {what} adds up to 100. {_PERCENTAGES} {advice}")


def check_outputs(args: Namespace) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    given = vars(args).get
    used = list(filter(None, map(given, ("data", "labels", "calibrator"))))
    for output in filter(None, map(given, ("output", "plot"))):
        for other in used:
            is_link = output.exists() and other.exists() and output.samefile(other)
            if is_link or output.resolve().is_relative_to(other.resolve()):
                harm = "gain a file" if other.is_dir() else "be overwritten"
                raise ValueError(f"{other} would {harm}. Choose another name for {output}.")
        writing.check_writable(output)
        used.append(output)
    if given("plot"):
        oc.plots.new_figure(1, 1)  # which fails without matplotlib
        if names.file_format(args.plot) not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, and it is {args.plot}.")
