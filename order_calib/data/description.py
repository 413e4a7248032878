"""The keywords that say how to read rows. They mean the same in every function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from order_calib.data.errors import InputError


@dataclasses.dataclass(kw_only=True)
class Description:
    """Keywords for reading the rows:
    dim: The axis of classes.
    ignore_index: Rows with this label are left out.
    probabilities: True for probabilities, and False for logits. None means logits, and refuses
        scores that could all be probabilities.
    multilabel: Whether each score has a label of its own, 0 or 1.
    class_names: One for each class. Labels may then be these names. If the names are numbers,
        the labels must be.
    """

    dim: int = -1
    ignore_index: int | None = -100
    probabilities: bool | None = None
    multilabel: bool = False
    class_names: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.probabilities not in (None, False, True):
            raise TypeError(
                f"probabilities must be None, False or True, and it is {self.probabilities!r}."
            )
        self.multilabel = bool(self.multilabel)
        if self.probabilities is not None:
            self.probabilities = bool(self.probabilities)


def reads_rows(**reasons: str) -> Callable[[Any], Any]:
    """Decorates a public function that reads rows.

    If the function takes `**description`, `help()` shows the fields of `Description` in its place.

    Args:
        reasons: For each keyword that the function refuses, why. That also replaces the advice of
            any error that would recommend the keyword.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def refusing(*args: Any, **keywords: Any) -> Any:
            for name, reason in reasons.items():
                value = keywords.pop(name, None)
                if value is not None and value is not False:
                    raise InputError(f"{name} does not apply here.", reason, option=name)
            try:
                return function(*args, **keywords)
            except InputError as error:
                if error.option in reasons:
                    error.args = (str(error).replace(error.advice, reasons[error.option]),)
                raise

        signature = inspect.signature(function)
        shown = dict(signature.parameters)
        if shown.pop("description", None):
            for name, keyword in inspect.signature(Description).parameters.items():
                if name not in reasons:
                    shown.setdefault(name, keyword)
        refusing.__signature__ = signature.replace(parameters=[*shown.values()])  # type: ignore[attr-defined]
        return refusing

    return decorate
