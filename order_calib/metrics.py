"""Measures of calibration. docs/metrics.md defines each.

Every function takes `(logits, labels)` and returns a float, added up in float64. They share these
keywords: `dim`, the axis of classes; `ignore_index`, a label whose rows are left out; and
`probabilities=True` if the scores are probabilities. Bins are `(low, high]`, with 0 in the first.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from order_calib import checks
from order_calib.labelled import Batch

MAX_BINS = 10_000
_NO_ROWS = "There are no rows to score: none were given, or all are ignored or have weight 0."


class Bins(NamedTuple):
    """Each bin's weight of rows, and its sums of confidence and of correct answers."""

    weight: Tensor
    confidence: Tensor
    correct: Tensor

    def error(self) -> Tensor:
        return (self.confidence - self.correct).abs().sum(-1) / self.weight.sum(-1)

    def debiased_square_error(self) -> Tensor:
        """Kumar, Liang and Ma (2019): each bin's square, less the variance of its accuracy."""
        size = self.weight.clamp(min=2)
        accuracy = self.correct / size
        square = (self.confidence / size - accuracy) ** 2 - accuracy * (1 - accuracy) / (size - 1)
        return ((self.weight >= 2) * self.weight * square).sum(-1).clamp(min=0) / self.weight.sum(
            -1
        )


class _Scored(NamedTuple):
    probabilities: Tensor
    losses: Tensor
    labels: Tensor
    weights: Tensor
    predictions: Tensor

    def top_label(self) -> tuple[Tensor, Tensor]:
        confidence = self.probabilities.gather(1, self.predictions[:, None])
        return confidence, (self.predictions == self.labels)[:, None]

    def every_class(self) -> tuple[Tensor, Tensor]:
        classes = torch.arange(self.probabilities.shape[1], device=self.labels.device)
        return self.probabilities, self.labels[:, None] == classes


def _score(batch: Batch) -> Iterator[_Scored]:
    for scores, labels, weights, _ in batch.chunks():
        if scores.device.type == "mps":  # it has no float64
            scores, labels = scores.cpu(), labels.cpu()
        wide = scores.double()
        logs = wide.log() if batch.probabilities else wide.log_softmax(1)
        probabilities = wide if batch.probabilities else wide.softmax(1)
        losses = -logs.gather(1, labels[:, None])[:, 0]
        yield _Scored(probabilities, losses, labels, weights.to(wide.device), scores.argmax(1))


def _bin(confidence: Tensor, correct: Tensor, weights: Tensor, edges: Tensor) -> Tensor:
    """The three sums of `Bins`, as (3, columns, bins). `edges` are the inner ones."""
    confidence, correct = confidence.T.contiguous().cpu(), correct.T.cpu()
    places = torch.searchsorted(edges, confidence)
    terms = torch.stack([torch.ones_like(confidence), confidence, correct]) * weights.cpu()
    sums = terms.new_zeros(3, len(confidence), edges.shape[-1] + 1)
    return sums.scatter_add_(2, places.expand_as(terms), terms)


class Accumulator:
    """The metrics that can be fed batch by batch, and merged across processes.

    Args:
        bins: The number of equal-width bins.
        classwise: Whether to keep bins for every class, as `classwise_ece` needs.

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
        probabilities: bool = False,
    ) -> None:
        checks.check_count("bins", bins, 1, MAX_BINS)
        self.bins, self.classwise = bins, classwise
        self._reading: dict[str, Any] = {
            "dim": dim,
            "ignore_index": ignore_index,
            "probabilities": probabilities,
        }
        self._sums: dict[str, Tensor] = {}

    def update(self, logits: Any, labels: Any, sample_weight: Any = None) -> "Accumulator":
        """Adds a batch. One that is refused adds nothing."""
        edges = torch.arange(1, self.bins, dtype=torch.float64, device="cpu") / self.bins
        total: dict[str, Tensor] = {}
        for rows in _score(Batch(logits, labels, sample_weight, **self._reading)):
            at_label = rows.probabilities.gather(1, rows.labels[:, None])
            misses = rows.probabilities.scatter(1, rows.labels[:, None], 1 - at_label)
            sums = {
                "nll": (rows.losses @ rows.weights).cpu(),
                "brier": (misses.square().sum(1) @ rows.weights).cpu(),
                "top": _bin(*rows.top_label(), rows.weights, edges)[:, 0],
            }
            if self.classwise:
                sums["classes"] = _bin(*rows.every_class(), rows.weights, edges)
            total = _add(total, sums)
        self._sums = _add(self._sums, total)
        return self

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Adds the rows that another accumulator has seen."""
        if (self.bins, self.classwise) != (other.bins, other.classwise):
            raise ValueError(
                "Only accumulators with the same bins and classwise can be merged: these have "
                f"{self.bins, self.classwise} and {other.bins, other.classwise}."
            )
        self._sums = _add(self._sums, other._sums)
        return self

    def gathered(self, group: Any = None) -> "Accumulator":
        """A new accumulator over the rows of every process in `group`, which must all call this."""
        parts: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(parts, self, group)
        total = copy.copy(parts[0])
        for part in parts[1:]:
            total.merge(part)
        return total

    def top_label_bins(self) -> Bins:
        """The points of a reliability diagram."""
        if not self._sums:
            raise ValueError(_NO_ROWS)
        return Bins(*self._sums["top"])

    def _mean(self, name: str) -> float:
        weight = self.top_label_bins().weight.sum()
        return float(self._sums[name] / weight)

    def nll(self) -> float:
        return self._mean("nll")

    def brier(self) -> float:
        return self._mean("brier")

    def accuracy(self) -> float:
        bins = self.top_label_bins()
        return float(bins.correct.sum() / bins.weight.sum())

    def ece(self) -> float:
        return float(self.top_label_bins().error())

    def classwise_ece(self) -> float:
        if "classes" not in self._sums:
            raise ValueError(
                _NO_ROWS if self.classwise else "Build the Accumulator with classwise=True."
            )
        return float(Bins(*self._sums["classes"]).error().mean())


def _add(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not ours or not theirs:
        return ours or theirs
    if "classes" in ours and ours["classes"].shape != theirs["classes"].shape:
        raise ValueError(
            f"Every batch must have the same classes: there were {ours['classes'].shape[1]}, and "
            f"now {theirs['classes'].shape[1]}."
        )
    return {name: total + theirs[name] for name, total in ours.items()}


def accuracy(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The share of rows whose first largest score is the label's."""
    return Accumulator(**options).update(logits, labels, sample_weight).accuracy()


def nll(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean negative log-probability of the label, unclipped."""
    return Accumulator(**options).update(logits, labels, sample_weight).nll()


def brier(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean squared distance to the one-hot label, summed over classes."""
    return Accumulator(**options).update(logits, labels, sample_weight).brier()


def ece(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The mean gap between confidence and accuracy, over `bins` bins of equal width."""
    return Accumulator(**options).update(logits, labels, sample_weight).ece()


def classwise_ece(logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any) -> float:
    """The same gap for each class's probability, averaged over classes."""
    totals = Accumulator(classwise=True, **options)
    return totals.update(logits, labels, sample_weight).classwise_ece()


def adaptive_ece(logits: Any, labels: Any, **options: Any) -> float:
    """ECE over `bins` bins of equal mass."""
    return float(_equal_mass_bins(logits, labels, False, **options).error())


def debiased_ece(logits: Any, labels: Any, **options: Any) -> float:
    """The debiased L2 gap between confidence and accuracy, over bins of equal mass."""
    return float(_equal_mass_bins(logits, labels, False, **options).debiased_square_error().sqrt())


def marginal_error(logits: Any, labels: Any, **options: Any) -> float:
    """The debiased L2 gap for each class's probability, as a root mean square over classes."""
    squares = _equal_mass_bins(logits, labels, True, **options).debiased_square_error()
    return float(squares.mean().sqrt())


def _equal_mass_bins(
    logits: Any,
    labels: Any,
    every_class: bool,
    *,
    bins: int = 15,
    dim: int = -1,
    ignore_index: int | None = -100,
    probabilities: bool = False,
) -> Bins:
    checks.check_count("bins", bins, 1, MAX_BINS)
    batch = Batch(logits, labels, dim=dim, ignore_index=ignore_index, probabilities=probabilities)
    parts = [rows.every_class() if every_class else rows.top_label() for rows in _score(batch)]
    if not parts:
        raise ValueError(_NO_ROWS)
    confidence, correct = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
    # An edge is the last value of its bin, so equal values share a bin.
    runs = torch.arange(len(confidence), device="cpu").tensor_split(min(bins, len(confidence)))
    edges = confidence.sort(0).values[[int(run[-1]) for run in runs[:-1]]].T.contiguous()
    return Bins(*_bin(confidence, correct, confidence.new_ones(1), edges))
