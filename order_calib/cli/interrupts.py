"""Lets Ctrl-C and SIGTERM end the command with one line, even while torch takes seconds to load.

Python imports the package before any code of the command can run, so the package imports this
first. In any other program it does nothing.
"""

import os
import signal
import sys

# A shell gives a program that a signal ended this status, plus the signal's number.
_SIGNALLED = 128
# Until the command starts its work, no file is open.
working = False


def report(number: int = signal.SIGINT) -> int:
    """Prints the line, and gives the exit status."""
    print("order-calib: interrupted.", file=sys.stderr, flush=True)
    return _SIGNALLED + number


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no class for this error."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def _stop(number: int, _: object) -> None:
    if working:
        raise KeyboardInterrupt(number)  # so that a file that is half written gets removed
    # An exception could be swallowed by a library that is half loaded.
    os._exit(report(number))


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is until Python has found the module
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "order_calib"
    return bool(sys.argv) and os.path.basename(sys.argv[0]).removesuffix(".exe") == "order-calib"


if _is_the_command():
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is for a job in the background
            signal.signal(number, _stop)
