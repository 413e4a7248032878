"""Lets Ctrl-C end the command with one line, even during the seconds that torch takes to load.

Python imports the package before any code of the command can run, so the package imports this
first. In any other program it does nothing.
"""

import os
import signal
import sys

_STATUS = 130


def report() -> int:
    """Prints the line, and gives the exit status."""
    print("order-calib: interrupted.", file=sys.stderr, flush=True)
    return _STATUS


def _leave(*_: object) -> None:
    # An exception could be swallowed by a library that is half loaded. No file is open yet.
    os._exit(report())


def raise_from_now_on() -> None:
    """Brings KeyboardInterrupt back, so that a file that is half written gets removed."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is until Python has found the module
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "order_calib"
    return bool(sys.argv) and os.path.basename(sys.argv[0]).removesuffix(".exe") == "order-calib"


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
