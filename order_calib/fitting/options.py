"""The keywords of `fit`, checked."""

import dataclasses
import math
import operator

from order_calib.data.description import Description
from order_calib.maps.baselines import MAX_MEMBERS
from order_calib.nn.layers import Hidden, hidden_widths
from order_calib.runtime import checks

# Wider rows get a head, and are refused by the methods whose size is their square.
MAX_SORTED = 4096
MAX_ROWS = 100_000
# Where whole rows are kept, the default is also no more rows than hold so many scores.
_WHOLE_SCORES = 2**27
_MULTILABEL_SCORES = 2**24
# It is never fewer than this.
_FEWEST_ROWS = 500
_FOLDS = 5
# The paper takes so many folds from so many classes on.
_PAPERS_FEWER_FOLDS = 3
_PAPERS_MANY_CLASSES = 1000

_KEEP_ORDER = ("auto", "temperature", "diag", "oi", "op")
_AFFINE = ("vector", "matrix", "dirichlet")
METHODS = (*_KEEP_ORDER, *_AFFINE, "unconstrained")
# The keywords that only some methods take.
_TAKEN_BY = {
    "head": ("auto", "oi", "op"),
    "hidden": ("diag", "oi", "op", "unconstrained"),
    "penalty": _AFFINE,
    "protocol": METHODS[1:],
    "multilabel": ("auto", "temperature"),
}
_LIMITS = {"head": (1, checks.MAX_HEAD), "folds": (2, MAX_MEMBERS), "max_rows": (1, 2**62)}


@dataclasses.dataclass(kw_only=True)
class Options(Description):
    method: str
    keep_predictions: bool | None
    max_rows: int | None
    seed: int
    head: int | None
    hidden: Hidden | None
    protocol: str | None
    penalty: float | None
    folds: int | None
    guard: bool
    progress: bool | None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("method", self.method, METHODS)
        checks.check_choice("protocol", self.protocol, (None, "paper"))
        if self.keep_predictions not in (None, True, False):
            raise ValueError(
                f"keep_predictions must be None, True or False, not {self.keep_predictions!r}."
            )
        self.seed = operator.index(self.seed)
        for name, methods in _TAKEN_BY.items():
            value = getattr(self, name)
            if value is not None and value is not False and self.method not in methods:
                raise ValueError(
                    f"{name} applies to the methods {methods}, and method is {self.method!r}."
                )
        if self.keep_predictions is not None:
            self.keep_predictions = bool(self.keep_predictions)
            if self.method != "auto" and self.keep_predictions != (self.method in _KEEP_ORDER):
                does = "can change" if self.keep_predictions else "always keeps"
                raise ValueError(
                    f"keep_predictions is {self.keep_predictions}, and the method {self.method!r} "
                    f'{does} predictions. Use method="auto", which does either.'
                )
        for name, limits in _LIMITS.items():
            if getattr(self, name) is not None:
                checks.check_count(name, getattr(self, name), *limits)
        if self.hidden is not None:
            hidden_widths(self.hidden)
        if self.penalty is not None and not 0 <= self.penalty < math.inf:
            raise ValueError(f"penalty must be finite and not negative, and it is {self.penalty}.")

    @property
    def default_maps(self) -> bool:
        """Whether the fit returns `RankSlopes` or `Curves`, and none of the paper's maps."""
        return self.method in _TAKEN_BY["head"] and self.hidden is None and self.protocol is None

    @property
    def sees_level(self) -> bool:
        """Whether the map may change if a number is added to all the logits of a row."""
        return not (self.default_maps or self.method == "temperature")

    def sees_places(self, num_classes: int) -> bool:
        """Whether the method has no map that treats all classes alike. A curve has two sides."""
        return self.multilabel or num_classes == 2 or self.method not in ("auto", "oi", "diag")

    def keeps_whole_rows(self, num_classes: int) -> bool:
        if self.multilabel:
            return True
        if self.default_maps:
            return self.keep_predictions is False and num_classes > 2
        return self.method not in ("temperature", "diag")

    def check_width(self, num_classes: int) -> None:
        if self.method in ("matrix", "dirichlet") and num_classes > MAX_SORTED:
            raise ValueError(
                f"{self.method} takes at most {MAX_SORTED} classes, and there are {num_classes}. "
                'Use method="auto" or "vector".'
            )

    def most_rows(self, num_classes: int) -> int:
        if self.max_rows is not None or not self.keeps_whole_rows(num_classes):
            return self.max_rows or MAX_ROWS
        scores = _MULTILABEL_SCORES if self.multilabel else _WHOLE_SCORES
        return min(max(scores // num_classes, _FEWEST_ROWS), MAX_ROWS)

    def fold_count(self, num_classes: int) -> int:
        fewer = self.protocol and num_classes >= _PAPERS_MANY_CLASSES
        return int(self.folds or (_PAPERS_FEWER_FOLDS if fewer else _FOLDS))
