"""What the command reads from any file, and what the user can say about it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from order_calib.cli import names
from order_calib.data.description import Description
from order_calib.data.errors import InputError
from order_calib.data.reader import Batch, has_one_score

# The library's advice names its keywords. This takes its place, and names the command's options.
_ADVICE: dict[str | None, str] = {
    "ignore_index": "To leave out the rows that have some label, give it to --ignore-index.",
    "dim": "Check that --dim names the axis of classes.",
    "multilabel": "If a row can have several labels, or none, pass --multilabel. For one-hot "
    "labels, give their argmax. For one score a pixel, --dim must name an axis of size 1.",
}


@dataclasses.dataclass
class Request(Description):
    """How to read a file and score it. Most fields are the options of the same name."""

    labels: Path | None = None
    # The columns that options name, by role.
    columns: dict[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    plot: Path | None = None
    # What a calibrator says: how many scores a row has, and the names of their columns.
    known_width: int = 0
    known_columns: Sequence[str] = ()
    # False where labels, weights and groups are only carried to an output.
    scored: bool = True


@dataclasses.dataclass
class Split:
    """The rows of a file, or those of it that are for fitting or for testing."""

    path: Path
    scores: Tensor
    # Whether the scores are probabilities, by the file's own word or else by a calibrator's.
    probabilities: bool = False
    labels: Tensor | None = None
    class_names: Sequence[str] | None = None
    # What came with the scores, as it came: those of `names.ARRAYS`, and "segments".
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    # What was read as what, to show the user.
    read_as: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    table: Any = None

    def width(self, dim: int) -> int:
        """The number of scores in a row."""
        return 1 if has_one_score(self.scores, dim) else self.scores.shape[dim]

    def listed(self, role: str) -> str:
        return names.listed(self.read_as[role])

    def keywords(self, request: Request) -> dict[str, Any]:
        """What the library's functions need to read these rows, beside the scores and labels."""
        return {
            "dim": request.dim,
            "ignore_index": request.ignore_index,
            "probabilities": request.probabilities,
            "multilabel": request.multilabel,
            "class_names": self.class_names,
            "sample_weight": self.arrays.get("sample_weight"),
            "groups": self.arrays.get("groups"),
        }

    def batch(self, request: Request) -> Batch:
        if not request.scored:
            return Batch(request, self.scores)
        if self.labels is None:
            raise ValueError(f"{self.path} has no labels. Name a file of them after it.")
        weights, groups = map(self.arrays.get, ("sample_weight", "groups"))
        return Batch(request, self.scores, self.labels, weights, groups)

    @contextlib.contextmanager
    def explaining(self, **advice: str) -> Iterator[None]:
        """Makes the reader's errors name the file, its line, and the command's options.

        Args:
            advice: For more of the library's keywords, what to say in place of its advice.
        """
        try:
            yield
        except InputError as error:
            if error.row is None:
                place = f"{self.path}:"
            elif self.table:
                place = self.table.place(self.table.filled[error.row])
            else:
                place = f"{self.path}: row {error.row}"
            way_out = (_ADVICE | advice).get(error.option, error.advice)
            raise ValueError(f"{place} {error.fault} {way_out}") from None
