"""What the command reads from any file, and what the user can say about it."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from order_calib.cli import names
from order_calib.data.reader import has_one_score


@dataclasses.dataclass
class Request:
    """How to read a file. Most fields are the options of the same name."""

    labels: Path | None = None
    # The columns that options name, by role.
    columns: dict[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    class_names: Sequence[str] | None = None
    encoding: str | None = None
    multilabel: bool = False
    dim: int = -1
    ignore_index: int = -100
    # What a calibrator says: how many scores a row has, and the names of their columns.
    known_width: int = 0
    known_columns: Sequence[str] = ()
    # False where labels, weights and groups are only carried to an output.
    scored: bool = True


@dataclasses.dataclass
class Split:
    path: Path
    scores: Tensor
    # Whether the file itself says that the scores are probabilities.
    probabilities: bool = False
    labels: Tensor | None = None
    class_names: Sequence[str] | None = None
    # What came with the scores, as it came: "labels", "sample_weight", "groups", "ids" and "by".
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    # What was read as what, to show the user.
    read_as: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    table: Any = None

    def width(self, dim: int) -> int:
        """The number of scores in a row."""
        return 1 if has_one_score(self.scores, dim) else self.scores.shape[dim]

    def weighting(self) -> dict[str, Any]:
        return {name: self.arrays.get(name) for name in ("sample_weight", "groups")}

    def listed(self, role: str) -> str:
        return names.listed(self.read_as[role])

    @contextlib.contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Makes an error about a row name the file, and the line if it has lines."""
        try:
            yield
        except ValueError as error:
            if match := re.match(r"Row (\d+) (.*)", str(error), re.DOTALL):
                row, table = int(match[1]), self.table
                place = table.place(table.filled[row]) if table else f"{self.path}: row {row}"
                error.args = (f"{place} {match[2]}",)
            raise
