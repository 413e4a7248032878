import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from order_calib.cli import check, commands, interrupts, names
from order_calib.fitting.options import METHODS

# The library's messages name its keywords, and the command's name its options.
_OPTIONS = {
    "probabilities=True": "--probabilities",
    "probabilities=False": "--logits",
    "multilabel=True": "--multilabel",
    "keep_predictions=False": "--no-keep-predictions",
    "ignore_index": "--ignore-index",
    "max_rows": "--max-rows",
}
_TABLES = "COLUMNS is a list with commas of names, numbers from 0, or patterns like 'logit_*'."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("order-calib", description="Calibrates a classifier's scores.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    fit = choices.add_parser("fit", help="fit a calibrator, score it on held-out rows and save it")
    apply = choices.add_parser("apply", help="write calibrated scores")
    evaluate = choices.add_parser("evaluate", help="audit scores, alone or with a calibrator")
    export = choices.add_parser("export", help="write an ONNX model from scores to probabilities")
    choices.add_parser("check", help="compare each backend with the reference")
    for name, command in choices.choices.items():
        command.set_defaults(run=getattr(check if name == "check" else commands, f"run_{name}"))
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    for command, count in ((apply, None), (evaluate, "?"), (export, None)):
        command.add_argument("calibrator", type=Path, nargs=count, help="a file that fit wrote")
    for command in (fit, apply, evaluate):
        _add_input(command)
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
    keeps = "without them, a bias toward classes is repaired too; with them, a score keeps its sign"
    add("--keep-predictions", action=argparse.BooleanOptionalAction, help=keeps)
    add("--max-rows", type=int, metavar="N", help="fit a sample of this many rows")
    add("--seed", type=int, default=0)
    apply.add_argument("--proba", action="store_true", help="write probabilities, and not logits")
    if words and words[0] in choices.choices:  # so that an option may stand between two files
        return choices.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def _add_input(command: argparse.ArgumentParser) -> None:
    add, table = command.add_argument, command.add_argument_group("tables", _TABLES).add_argument
    add("data", type=Path, help="a table, or an .npz, .npy, .safetensors or .pt file")
    add("labels", type=Path, nargs="?", help="the labels, if they have a file of their own")
    despite = "the input is logits, although it looks like probabilities"
    add("--logits", dest="probabilities", action="store_const", const=False, help=despite)
    in_order = "the labels' names in the order of the scores; for one score, the positive one last"
    add("--class-names", metavar="A,B", help=in_order)
    for role, (flag, meaning) in names.OPTIONS.items():
        if role != "segments" or command.prog.endswith("evaluate"):
            table(flag, dest=f"as {role}", metavar="COLUMNS", action="append", help=meaning)
    table("--encoding", help="that of a text which is not UTF-8, UTF-16 or UTF-32")


def _with_options(text: str) -> str:
    for keyword, option in _OPTIONS.items():
        text = re.sub(rf"(?<![\w'/]){keyword}(?![\w'/]|\.\w)", option, text)
    return text


def _say(kind: str, message: object) -> None:
    print(f"order-calib: {kind}: {_with_options(' '.join(str(message).split()))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        interrupts.raise_from_now_on()
        with warnings.catch_warnings(record=True) as caught:
            commands.check_outputs(args)
            result, text = args.run(args)
    except KeyboardInterrupt:
        return interrupts.report()
    except (ImportError, OSError, TypeError, ValueError) as error:
        _say("error", error)
        return 1
    for warning in caught:
        _say("warning", warning.message)
    # JSON has no infinity, which is the NLL of a label with probability 0, and no NaN.
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)
    text = json.dumps(finite, indent=2) if args.json else _with_options(text)
    # A class's name may be more than the terminal can show.
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`, which has read all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if result.get("passed", True) else 1
