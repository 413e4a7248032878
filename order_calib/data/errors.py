"""The error for input that cannot be read."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """Its message is the row, the fault and the advice. The command words its own from the fields.

    Attributes:
        fault: What is wrong. If there is a row, this goes on from "Row 7".
        advice: The way out, in terms of the library's keywords.
        row: The number of the row at fault, in its batch.
        option: The keyword that the advice is about.
    """

    def __init__(
        self, fault: str, advice: str = "", *, row: int | None = None, option: str | None = None
    ) -> None:
        subject = "" if row is None else f"Row {row} "
        super().__init__(f"{subject}{fault} {advice}".rstrip())
        self.fault = fault
        self.advice = advice
        self.row = row
        self.option = option


@contextlib.contextmanager
def prefixing(prefix: str) -> Iterator[None]:
    """Says which batch or output an error is about."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{prefix}{error}",)
        raise
