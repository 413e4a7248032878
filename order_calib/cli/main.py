import argparse
import csv
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from order_calib.cli import commands
from order_calib.fitting.options import METHODS

_INTERRUPTED = 130
# The library's messages name its keywords, and the command's name its options.
_OPTIONS = {
    "probabilities=True": "--probabilities",
    "probabilities=False": "--logits",
    "multilabel=True": "--multilabel",
    "keep_predictions=False": "--no-keep-predictions",
    "keep_predictions=True": "--keep-predictions",
    "ignore_index": "--ignore-index",
    "max_rows": "--max-rows",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="order-calib", description="Calibrates a classifier and keeps its predictions."
    )
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    fit = choices.add_parser("fit", help="fit a calibrator, score it on held-out rows and save it")
    apply = choices.add_parser("apply", help="write calibrated scores")
    evaluate = choices.add_parser("evaluate", help="score data before and after a calibrator")
    check = choices.add_parser("check", help="compare each backend with the reference")
    fit.set_defaults(run=commands.run_fit)
    apply.set_defaults(run=commands.run_apply)
    evaluate.set_defaults(run=commands.run_evaluate)
    check.set_defaults(run=commands.run_check)

    for command in (apply, evaluate):
        command.add_argument("calibrator", type=Path, help="a file that fit wrote")
    for command in (fit, apply, evaluate):
        _add_input(command)
    for command in (fit, apply):
        command.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    for command in (fit, evaluate):
        command.add_argument(
            "--ignore-index", type=int, default=-100, metavar="LABEL", help="leave these rows out"
        )
        command.add_argument("--plot", type=Path, metavar="FILE", help="draw reliability diagrams")
    for command in (fit, apply, evaluate, check):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    fit.add_argument(
        "--method", choices=METHODS, default="auto", help="the last four can change predictions"
    )
    fit.add_argument("--dim", type=int, default=-1, help="the axis of classes (default: the last)")
    fit.add_argument(
        "--keep-predictions",
        action=argparse.BooleanOptionalAction,
        help="without them, a bias toward some classes is repaired too; with them, one score "
        "keeps its sign",
    )
    fit.add_argument("--multilabel", action="store_true", help="each score has a label, 0 or 1")
    fit.add_argument("--max-rows", type=int, metavar="N", help="fit a sample of this many rows")
    fit.add_argument("--seed", type=int, default=0)
    apply.add_argument("--proba", action="store_true", help="write probabilities, and not logits")
    # On apply, --probabilities would read as a request for them.
    for command in (fit, apply, evaluate):
        kind = command.add_mutually_exclusive_group()
        if command is fit:
            kind.add_argument(
                "--probabilities",
                action="store_const",
                const=True,
                help="the scores are probabilities",
            )
        kind.add_argument(
            "--logits",
            dest="probabilities",
            action="store_const",
            const=False,
            help="the input is logits, although it looks like probabilities",
        )
    return parser


def _add_input(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "data", type=Path, help="a .csv, .tsv, .txt, .parquet, .npz, .npy, .safetensors or .pt file"
    )
    command.add_argument(
        "labels", type=Path, nargs="?", help="the labels, if they have a file of their own"
    )
    command.add_argument(
        "--class-names",
        type=lambda text: [name.strip() for name in next(csv.reader([text]), [])],
        metavar="A,B",
        help="the labels' names in the order of the scores; for one score, the positive one last",
    )
    table = command.add_argument_group(
        "tables",
        "COLUMNS is a list with commas of names, numbers from 0, or patterns like 'logit_*'.",
    )
    for option, meaning in [
        ("--score-columns", "the scores, in the order of the classes"),
        ("--label-column", "the labels; several for multi-label rows"),
        ("--id-column", "what joins a file of labels to the scores"),
        ("--ignore-column", "leave these out"),
    ]:
        table.add_argument(option, metavar="COLUMNS", action="append", default=[], help=meaning)
    table.add_argument("--group-column", metavar="NAME", help="each row's independent example")
    table.add_argument("--weight-column", metavar="NAME", help="each row's weight")
    table.add_argument(
        "--encoding", default="utf-8", help="for text with no byte-order mark (default: utf-8)"
    )


def _with_options(text: str) -> str:
    for keyword, option in _OPTIONS.items():
        text = re.sub(rf"(?<![\w'/]){keyword}(?![\w'/]|\.\w)", option, text)
    return text


def _say(kind: str, message: object) -> None:
    print(f"order-calib: {kind}: {_with_options(' '.join(str(message).split()))}", file=sys.stderr)


def _as_json(result: object) -> str:
    """JSON has no infinity, which is the NLL of a label with probability 0, and no NaN."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result, text = args.run(args)
    except KeyboardInterrupt:
        print("order-calib: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except (ImportError, OSError, TypeError, ValueError) as error:
        _say("error", error)
        return 1
    for warning in caught:
        _say("warning", warning.message)
    text = _as_json(result) if args.json else _with_options(text)
    # A class's name may be more than the terminal can show.
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`, which has read all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if result.get("passed", True) else 1
