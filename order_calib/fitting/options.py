"""The keywords of `fit`, checked against the table of methods."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

from order_calib import checks
from order_calib.fitting.family import Family, Settings
from order_calib.fitting.methods import METHODS
from order_calib.maps.baselines import MAX_MEMBERS
from order_calib.maps.calibrator import checked_names
from order_calib.nn.layers import hidden_widths

MAX_ROWS = 100_000
# Where whole rows are kept, the default is also no more rows than hold so many scores.
_WHOLE_SCORES, _MULTILABEL_SCORES, _FEWEST_ROWS = 2**27, 2**24, 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    method: str
    dim: int
    ignore_index: int | None
    probabilities: bool | None
    multilabel: bool
    max_rows: int | None
    class_names: Sequence[str] | None
    seed: int
    folds: int | None

    def __post_init__(self) -> None:
        checks.check_choice("method", self.method, tuple(METHODS))
        checks.check_choice("protocol", self.protocol, (None, "paper"))
        object.__setattr__(self, "seed", operator.index(self.seed))
        for name in ("head", "hidden", "penalty", "protocol", "multilabel"):
            methods = tuple(key for key, method in METHODS.items() if name in method.keywords)
            value = getattr(self, name)
            if value is not None and value is not False and self.method not in methods:
                raise ValueError(
                    f"{name} applies to the methods {methods}, and method is {self.method!r}."
                )
        self._check_keep_predictions()
        for name, low, high in [
            ("head", 1, checks.MAX_HEAD),
            ("folds", 2, MAX_MEMBERS),
            ("max_rows", 1, 2**62),
        ]:
            if getattr(self, name) is not None:
                checks.check_count(name, getattr(self, name), low, high)
        if self.hidden is not None:
            hidden_widths(self.hidden)
        if self.penalty is not None and not 0 <= self.penalty < math.inf:
            raise ValueError(f"penalty must be finite and not negative, and it is {self.penalty}.")

    def _check_keep_predictions(self) -> None:
        if self.keep_predictions not in (None, True, False):
            raise ValueError(
                f"keep_predictions must be None, True or False, and it is "
                f"{self.keep_predictions!r}."
            )
        if self.keep_predictions is None:
            return
        object.__setattr__(self, "keep_predictions", bool(self.keep_predictions))
        method = METHODS[self.method]
        if method.freed is None and self.keep_predictions != method.family.keeps_order:
            does = "can change" if self.keep_predictions else "always keeps"
            raise ValueError(
                f"keep_predictions is {self.keep_predictions}, and the method {self.method!r} "
                f'{does} predictions. Use method="auto", which does either.'
            )

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords of `Batch`."""
        return {
            name: getattr(self, name)
            for name in ("dim", "ignore_index", "probabilities", "multilabel")
        }

    def family(self, num_classes: int) -> type[Family]:
        return METHODS[self.method].choose(self, num_classes, self.multilabel)

    def check_width(self, num_classes: int) -> None:
        checked_names(self.class_names, num_classes)
        if num_classes > (most := self.family(num_classes).most_classes):
            raise ValueError(
                f"{self.method} takes at most {most} classes, and there are {num_classes}. "
                'Use method="auto" or "vector".'
            )

    def most_rows(self, num_classes: int) -> int:
        if self.max_rows is not None:
            return self.max_rows
        if not (self.multilabel or self.family(num_classes).needs_whole_rows):
            return MAX_ROWS
        scores = _MULTILABEL_SCORES if self.multilabel else _WHOLE_SCORES
        return min(max(scores // num_classes, _FEWEST_ROWS), MAX_ROWS)
