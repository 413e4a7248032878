import functools
from typing import Any

from torch import Tensor, distributed

from order_calib.data.description import Description, reads_rows
from order_calib.data.reader import Batch
from order_calib.data.resemblance import Resemblance
from order_calib.metrics import scoring
from order_calib.metrics.bins import BINS, Bins, add_up, equal_width

NO_INTERVAL = "Groups change only a figure's interval. For intervals, use metrics.compare."


class Accumulator:
    """The metrics that can be fed batch by batch, and merged across processes.

    Args:
        bins: The number of equal-width bins.
        classwise: Whether to keep bins for every class, as `classwise_ece` needs.

    The other keywords say how to read the rows, as in `fit`. Whether the scores could be
    probabilities is judged on all the rows so far, when a metric is asked for.

    >>> totals = Accumulator(probabilities=True)
    >>> totals.update([[0.95, 0.05, 0]], [0]).update([[1, 0, 0]], [1]).ece()
    0.475
    """

    @reads_rows(groups=NO_INTERVAL, sample_weight="Give each batch's weights to update.")
    def __init__(self, *, bins: int = BINS, classwise: bool = False, **description: Any) -> None:
        self.bins = bins
        self.classwise = classwise
        self._edges = equal_width(bins)
        self._description = Description(**description)
        self._sums: dict[str, Tensor] = {}
        self._resemblance = Resemblance()

    def update(self, logits: Any, labels: Any, sample_weight: Any = None) -> "Accumulator":
        """Adds a batch. One that is refused adds nothing."""
        batch = Batch(self._description, logits, labels, sample_weight)
        total = self._sums
        resemblance = self._resemblance
        for chunk in batch.chunks():
            rows, classes = scoring.score(batch, chunk)
            sums = {name: terms.sum() for name, terms in rows.weighted().items()}
            sums["bins"] = add_up(rows.claims.pooled(), self._edges)[:, 0]
            if self.classwise:
                sums["classes"] = add_up(classes, self._edges)
            total = _add(total, sums)
            resemblance = resemblance.plus(batch.resemblance(chunk))
        self._sums = total
        self._resemblance = resemblance
        return self

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Adds the rows that another accumulator has seen."""
        if (self.bins, self.classwise) != (other.bins, other.classwise):
            raise ValueError(
                "Only accumulators with the same bins and classwise can be merged: these have "
                f"{self.bins, self.classwise} and {other.bins, other.classwise}."
            )
        resemblance = self._resemblance.plus(other._resemblance)
        self._sums = _add(self._sums, other._sums)
        self._resemblance = resemblance
        return self

    def gathered(self, group: Any = None) -> "Accumulator":
        """A new accumulator over the rows of every process in `group`, which must all call this."""
        parts: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(parts, self, group)
        return functools.reduce(Accumulator.merge, parts)

    def _judged(self) -> dict[str, Tensor]:
        self._resemblance.check(self._description.probabilities)
        return self._sums

    def top_label_bins(self) -> Bins:
        """The bins of `ece`, which for one score a row are those of the positive class."""
        return Bins(*self._judged()["bins"])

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
    if "classes" in ours and ours["classes"].shape != theirs["classes"].shape:
        raise ValueError(
            f"Every batch must have the same classes: there were {ours['classes'].shape[1]}, and "
            f"now {theirs['classes'].shape[1]}."
        )
    return {name: total + theirs[name] for name, total in ours.items()}
