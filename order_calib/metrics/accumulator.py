import copy
from typing import Any

from torch import Tensor, distributed

from order_calib.data.labelled import Batch
from order_calib.data.resemblance import Resemblance
from order_calib.metrics import scoring
from order_calib.metrics.bins import Bins, add_up, equal_width

_MEANS = ("nll", "brier", "accuracy")


class Accumulator:
    """The metrics that can be fed batch by batch, and merged across processes.

    Args:
        bins: The number of equal-width bins.
        classwise: Whether to keep bins for every class, as `classwise_ece` needs.
        dim: The axis of classes.
        ignore_index: Rows with this label are left out.
        probabilities: True for probabilities, and False for logits. None means logits, but no
            metric is given while all the rows so far look like probabilities.
        multilabel: Whether each score has a label of its own, 0 or 1.

    >>> totals = Accumulator(probabilities=True)
    >>> totals.update([[0.95, 0.05, 0]], [0]).update([[1, 0, 0]], [1]).ece()
    0.475
    """

    def __init__(
        self,
        *,
        bins: int = 15,
        classwise: bool = False,
        dim: int = -1,
        ignore_index: int | None = -100,
        probabilities: bool | None = None,
        multilabel: bool = False,
    ) -> None:
        self.bins, self.classwise, self._edges = bins, classwise, equal_width(bins)
        self._reading: dict[str, Any] = {
            "dim": dim,
            "ignore_index": ignore_index,
            "probabilities": probabilities,
            "multilabel": multilabel,
        }
        self._sums: dict[str, Tensor] = {}
        self._resemblance = Resemblance()

    def update(self, logits: Any, labels: Any, sample_weight: Any = None) -> "Accumulator":
        """Adds a batch. One that is refused adds nothing."""
        batch, resemblance = (
            Batch(logits, labels, sample_weight, **self._reading),
            self._resemblance,
        )
        curve = "positive class" if scoring.by_positive_class(batch) else "top label"
        total: dict[str, Tensor] = {}
        for chunk in batch.chunks():
            if self._reading["probabilities"] is None:
                resemblance += batch.resemblance(chunk)
            rows = scoring.score(batch, chunk)
            sums = {name: (getattr(rows, name) * rows.claims.weight).sum() for name in _MEANS}
            sums[curve] = add_up(rows.claims.pooled(), self._edges)[:, 0]
            if self.classwise:
                sums["classes"] = add_up(rows.classes, self._edges)
            total = _add(total, sums)
        self._sums, self._resemblance = _add(self._sums, total), resemblance
        return self

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Adds the rows that another accumulator has seen."""
        if (self.bins, self.classwise) != (other.bins, other.classwise):
            raise ValueError(
                "Only accumulators with the same bins and classwise can be merged: these have "
                f"{self.bins, self.classwise} and {other.bins, other.classwise}."
            )
        self._sums = _add(self._sums, other._sums)
        self._resemblance += other._resemblance
        return self

    def gathered(self, group: Any = None) -> "Accumulator":
        """A new accumulator over the rows of every process in `group`, which must all call this."""
        parts: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(parts, self, group)
        total = copy.copy(parts[0])
        for part in parts[1:]:
            total.merge(part)
        return total

    def _judged(self) -> dict[str, Tensor]:
        if not self._sums:
            raise ValueError(scoring.NO_ROWS)
        self._resemblance.check(None)
        return self._sums

    def top_label_bins(self) -> Bins:
        """The bins of `ece`, which for one score a row are those of the positive class."""
        sums = self._judged()
        return Bins(*sums["top label" if "top label" in sums else "positive class"])

    def _mean(self, name: str) -> float:
        return float(self._judged()[name] / self.top_label_bins().weight.sum())

    def nll(self) -> float:
        return self._mean("nll")

    def brier(self) -> float:
        return self._mean("brier")

    def accuracy(self) -> float:
        return self._mean("accuracy")

    def ece(self) -> float:
        return float(self.top_label_bins().errors())

    def classwise_ece(self) -> float:
        if not self.classwise:
            raise ValueError("Build the Accumulator with classwise=True.")
        return float(Bins(*self._judged()["classes"]).errors().mean())


def _add(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not ours or not theirs:
        return ours or theirs
    if ours.keys() != theirs.keys():
        raise ValueError(
            "Every batch must have the same kind of rows: some have one score for each label, and "
            "others a score for each class."
        )
    if "classes" in ours and ours["classes"].shape != theirs["classes"].shape:
        raise ValueError(
            f"Every batch must have the same classes: there were {ours['classes'].shape[1]}, and "
            f"now {theirs['classes'].shape[1]}."
        )
    return {name: total + theirs[name] for name, total in ours.items()}
