"""The command's options, and how it prints a result or an error."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from order_calib.cli import check, commands, interrupts, names
from order_calib.fitting.options import METHODS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("order-calib", description="Calibrates a classifier's scores.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary)
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    fit = add_command("fit", commands.run_fit, "fit a calibrator, score it and save it")
    apply = add_command("apply", commands.run_apply, "write calibrated scores")
    evaluate = add_command("evaluate", commands.run_evaluate, "audit scores, or a calibrator")
    export = add_command("export", commands.run_export, "write a calibrator as an ONNX model")
    add_command("check", check.run_check, "compare each backend with the reference")

    for command in (apply, evaluate, export):
        count = "?" if command is evaluate else None
        command.add_argument("calibrator", type=Path, nargs=count, help="a file that fit wrote")
    for command in (fit, apply, evaluate):
        _add_input(command, has_segments=command is evaluate)
    for command in (fit, apply, export):
        command.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    for add in (fit.add_argument, evaluate.add_argument):
        add("--probabilities", action="store_const", const=True, help="the input is probabilities")
        add("--multilabel", action="store_true", help="each score has a label, 0 or 1")
        add("--dim", type=int, default=-1, help="the axis of classes (default: the last)")
        add("--ignore-index", type=int, default=-100, metavar="LABEL", help="leave these rows out")
        add("--plot", type=Path, metavar="FILE", help="draw reliability diagrams")
    add = fit.add_argument
    add("--method", choices=METHODS, default="auto", help="the last four can change predictions")
    add(
        "--keep-predictions",
        action=argparse.BooleanOptionalAction,
        help="with this, one score keeps its sign; with no, a bias toward classes is repaired too",
    )
    add("--max-rows", type=int, metavar="N", help="fit a sample of this many rows")
    add("--seed", type=int, default=0)
    apply.add_argument("--proba", action="store_true", help="write probabilities, and not logits")
    if words and words[0] in subparsers.choices:  # so that an option may stand between two files
        return subparsers.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def _add_input(command: argparse.ArgumentParser, has_segments: bool) -> None:
    add = command.add_argument
    add("data", type=Path, help="a table, or an .npz, .npy, .safetensors or .pt file")
    add("labels", type=Path, nargs="?", help="the labels, if they have a file of their own")
    add(
        "--logits",
        dest="probabilities",
        action="store_const",
        const=False,
        help="the input is logits, whatever its name or its values suggest",
    )
    add(
        "--class-names",
        metavar="A,B",
        help="the labels' names in the order of the scores; for one score, the positive one last",
    )
    add = command.add_argument_group(
        "tables", "COLUMNS is a list with commas of names, numbers from 0, or patterns like 'z_*'."
    ).add_argument
    for role, (flag, meaning) in names.OPTIONS.items():
        if role != "segments" or has_segments:
            add(flag, dest=f"as {role}", metavar="COLUMNS", action="append", help=meaning)
    add("--encoding", help="that of a text which is not UTF-8, UTF-16 or UTF-32")


def _say(kind: str, message: object) -> None:
    print(f"order-calib: {kind}:", *str(message).split(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        interrupts.working = True
        with warnings.catch_warnings(record=True) as caught:
            commands.check_outputs(args)
            result, text = args.run(args)
    except KeyboardInterrupt as interrupt:
        return interrupts.report(*interrupt.args)
    except (ImportError, NotImplementedError, OSError, TypeError, ValueError) as error:
        _say("error", error)
        return 1
    except Exception as error:
        if not interrupts.is_out_of_memory(error):
            raise
        _say("error", "There is not enough memory. Give the command fewer rows at a time.")
        return 1
    finally:
        interrupts.working = False
    for warning in caught:
        _say("warning", warning.message)
    if args.json:
        # JSON has no infinity, which is the NLL of a label with probability 0, and no NaN.
        text = json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2)
    # A class's name may be more than the terminal can show.
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`, which has read all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if result.get("passed", True) else 1
