"""What the command reads from any file, and what the user can say about it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from order_calib import labelled
from order_calib.cli import names


@dataclasses.dataclass
class Request:
    """How to read a file. Most fields are the options of the same name."""

    labels: Path | None = None
    score_columns: Sequence[str] = ()
    label_column: Sequence[str] = ()
    id_column: Sequence[str] = ()
    group_column: str | None = None
    weight_column: str | None = None
    ignore_column: Sequence[str] = ()
    class_names: Sequence[str] | None = None
    encoding: str = "utf-8"
    multilabel: bool = False
    dim: int = -1
    ignore_index: int = -100
    # The names that a calibrator has for its columns of scores.
    known_columns: Sequence[str] | None = None
    # False where labels, weights and groups are only carried to an output.
    scored: bool = True


@dataclasses.dataclass
class Split:
    path: Path
    scores: Tensor
    # Whether the file itself says that the scores are probabilities.
    probabilities: bool = False
    labels: Tensor | None = None
    labels_are_names: bool = False
    weights: Tensor | None = None
    groups: Tensor | None = None
    class_names: Sequence[str] | None = None
    # What was read as what, to show the user.
    read_as: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    # What `apply` keeps: an archive's other arrays, or a table and its columns of scores.
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)
    table: Any = None
    score_columns: Sequence[int] = ()
    place: Callable[[int], str] = "row {}".format

    def width(self, dim: int) -> int:
        """The number of scores in a row."""
        return 1 if labelled.has_one_score(self.scores, dim) else self.scores.shape[dim]

    def count(self, request: Request) -> int:
        """The number of values that a label can take."""
        return 2 if request.multilabel else max(self.width(request.dim), 2)

    def listed(self, role: str) -> str:
        found = self.read_as[role]
        return names.listed(found) + f" ({len(found)} in all)" * (len(found) > names.MOST_LISTED)

    @contextlib.contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Makes an error about a row name the file, and the line if it has lines."""
        try:
            yield
        except ValueError as error:
            match = re.match(r"Row (\d+) (.*)", str(error), re.DOTALL)
            if match is None:
                raise
            raise ValueError(f"{self.path}: {self.place(int(match[1]))} {match[2]}") from None

    def describe(self) -> str:
        parts = [f"  {role + ':':10}{self.listed(role)}" for role in self.read_as]
        return "\n".join([f"Read {self.path}:", *parts, *(f"  {note}" for note in self.notes)])
