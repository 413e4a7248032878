import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from order_calib.cli import commands
from order_calib.fitting.fit import METHODS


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
        command.add_argument("data", type=Path, help="a .npz, .npy, .safetensors, .pt or .csv file")
        command.add_argument(
            "labels", type=Path, nargs="?", help="the labels, if they have a file of their own"
        )
        command.add_argument(
            "--label-column", metavar="NAME", help="for CSV: a name, or a number from 0"
        )
        command.add_argument(
            "--ignore-column",
            metavar="NAME",
            action="append",
            default=[],
            help="for CSV; repeatable",
        )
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
    fit.add_argument("--probabilities", action="store_true", help="the scores are probabilities")
    fit.add_argument("--dim", type=int, default=-1, help="the axis of classes (default: the last)")
    fit.add_argument("--seed", type=int, default=0)
    apply.add_argument("--proba", action="store_true", help="write probabilities, and not logits")
    return parser


def _say(kind: str, message: object) -> None:
    text = " ".join(str(message).split()).replace("probabilities=True", "--probabilities")
    print(f"order-calib: {kind}: {text}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result, text = args.run(args)
    except (ImportError, OSError, TypeError, ValueError) as error:
        _say("error", error)
        return 1
    for warning in caught:
        _say("warning", warning.message)
    print(json.dumps(result, indent=2) if args.json else text)
    return 0 if result.get("passed", True) else 1
