"""Reads a fit's batches into one sample of a bounded size, in one process or several."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib.data.batches import from_trainer
from order_calib.data.errors import InputError, prefixing
from order_calib.data.reader import Batch, Chunk
from order_calib.data.resemblance import Resemblance, is_distribution, masks_as_zeros
from order_calib.fitting import masks
from order_calib.fitting.options import Options
from order_calib.fitting.progress import with_progress
from order_calib.fitting.summary import Summary, place_name
from order_calib.reference.weak_order import MASK_LEVEL

# The sample is cut back once it is this many times its size.
_SLACK = 1.5
# This share of the sample is divided evenly among the labels, so that rare ones stay in it.
_RESERVED = 0.25
# Each process numbers its first axes from its rank times this.
_NUMBERS_A_PROCESS = 2**40


class Shape(NamedTuple):
    num_classes: int
    binary: bool
    has_groups: bool


class Sample:
    """The rows so far, and what must be judged on all of them.

    Each row draws a ticket. The sample holds the lowest of each stratum, which is a label, and then
    the lowest of the rest. In the end each stratum is weighted up to all that it was.
    """

    def __init__(self, options: Options, rank: int) -> None:
        self.options, self.rows = options, 0
        self.shape: Shape | None = None
        self.grouped_by: str | None = None
        self.device: torch.device | None = None
        self.resemblance, self._low_scores = Resemblance(), masks.LowScores()
        self._draws = np.random.default_rng([options.seed % 2**64, rank])
        self._parts: list[Summary] = []
        # For each stratum: its weight so far, and the highest ticket that can be in the sample.
        self._totals = torch.zeros(1, dtype=torch.float64, device="cpu")
        self._last_tickets = self._totals + 1
        # The lowest score that a label has, and its place.
        self._lowest_label: tuple[float, tuple[int, ...]] = (math.inf, ())

    def expect(self, shape: Shape | None, grouped_by: str | None) -> None:
        if self.shape and shape and self.shape != shape:
            if self.shape.has_groups != shape.has_groups:
                raise ValueError("Some batches have groups and others have none. Give them to all.")
            widths = [1 if s.binary else s.num_classes for s in (self.shape, shape)]
            raise ValueError(f"Every batch must have the same width, and there are {widths}.")
        if shape and not self.shape:
            self.options.check_width(shape.num_classes)
            self._limit = self.options.most_rows(shape.num_classes)
            strata = shape.num_classes + self.options.multilabel
            self._reserve = int(_RESERVED * self._limit / strata)
            self._totals = self._totals.new_zeros(strata if self._reserve else 1)
            self._last_tickets = self._totals + 1
        self.shape, self.grouped_by = self.shape or shape, self.grouped_by or grouped_by

    def add(self, batch: Batch, chunk: Chunk, place: tuple[int, int], first_group: int) -> None:
        self.resemblance = self.resemblance.plus(batch.resemblance(chunk))
        if batch.probabilities and self.options.sees_level:
            _refuse_short_rows(chunk)
        if batch.scores.dtype == torch.float16:  # its minimum is a mask at any level
            chunk = chunk._replace(scores=torch.threshold(chunk.scores, MASK_LEVEL, -math.inf))
        if chunk.scores.amin() <= masks.LOW:
            self._note_low_scores(chunk, place)

        strata = self._strata(chunk.labels.cpu())
        tickets = torch.from_numpy(self._draws.random(len(strata)))
        self.rows += len(strata)
        self._totals += strata.bincount(chunk.weights, len(self._totals))
        if not (chosen := tickets <= self._last_tickets[strata]).any():
            return
        if not chosen.all():
            chunk = Chunk(*(t[chosen.to(t.device)] for t in chunk))
        numbers = chunk.numbers[:, None]
        places = torch.cat([numbers.new_tensor(place).expand(len(numbers), 2), numbers], 1)
        part = Summary.of(batch, chunk, self.options, places, tickets[chosen], strata[chosen])
        if batch.grouped_by != "groups":
            part.traits.group.add_(first_group)
        # Small parts are joined as they come, so that they do not pin the heap between batches.
        while self._parts and len(self._parts[-1]) <= len(part) < self._limit * (_SLACK - 1) / 2:
            part = self._parts.pop().joined([part])
        self._parts.append(part)
        if sum(map(len, self._parts)) > _SLACK * self._limit:
            self._cut()

    def _strata(self, labels: Tensor) -> Tensor:
        if labels.ndim == 2 and self._reserve:
            # A multi-label row goes by its rarest positive, and the last stratum has none.
            counts = self._totals[:-1] + (labels == 1).sum(0)
            least, rarest = torch.where(labels == 1, counts, math.inf).min(1)
            return torch.where(least < math.inf, rarest, len(counts))
        return labels if self._reserve else labels.new_zeros(len(labels))

    def _note_low_scores(self, chunk: Chunk, place: tuple[int, int]) -> None:
        self._low_scores.add(chunk.scores)
        if self.options.multilabel:
            at_labels = torch.where(chunk.labels == 1, chunk.scores, math.inf).amin(1)
        else:
            at_labels = chunk.scores.gather(1, chunk.labels[:, None])[:, 0]
        lowest, row = at_labels.min(0)
        found = float(lowest), (*place, int(chunk.numbers[int(row)]))
        self._lowest_label = min(self._lowest_label, found)

    def _cut(self) -> None:
        tickets = torch.cat([part.tickets for part in self._parts])
        strata = torch.cat([part.strata for part in self._parts])
        if len(tickets) <= self._limit:
            return
        last = torch.zeros_like(self._totals)
        if self._reserve:
            sizes = strata.bincount(minlength=len(last))
            places = (sizes.cumsum(0) - sizes + self._reserve - 1).clamp(max=len(tickets) - 1)
            last = torch.where(
                sizes < self._reserve, 1, tickets[(strata + tickets).argsort()[places]]
            )
        common = torch.where(tickets <= last[strata], 0, tickets).kthvalue(self._limit).values
        self._last_tickets = last.clamp(min=common)
        for i, part in enumerate(self._parts):
            self._parts[i] = part[part.tickets <= self._last_tickets[part.strata]]

    def merge(self, other: "Sample") -> None:
        self.expect(other.shape, other.grouped_by)
        self.rows, self._parts = self.rows + other.rows, self._parts + other._parts
        self._totals += other._totals
        self.resemblance = self.resemblance.plus(other.resemblance)
        self._low_scores.merge(other._low_scores)
        self._lowest_label = min(self._lowest_label, other._lowest_label)

    def finish(self) -> tuple[Summary, Shape, int, list[str]]:
        """The sample, its shape, the doublings of its mask level, and notes for the report."""
        self.resemblance.check(self.options.probabilities)
        assert self.shape is not None
        self._cut()
        summary, self._parts, notes = self._parts[0].joined(self._parts[1:]), [], []
        if len(summary) < self.rows:
            weights, strata = summary.traits.weight, summary.strata
            weights *= (self._totals / strata.bincount(weights, len(self._totals)))[strata]
            notes.append(
                f"Fitted on a random sample of {len(summary)} of the {self.rows} rows, which "
                "keeps rare labels. max_rows sets its size."
            )
        doublings = self._low_scores.mask_doublings(self.rows, float(summary.top.median()))
        level, (lowest, place) = MASK_LEVEL * 2.0**doublings, self._lowest_label
        if lowest <= level:
            rank, batch, row = place
            with prefixing(place_name(rank, batch)):
                raise InputError(
                    f"has its label on a masked logit (-inf, or {level:g} or less), which no "
                    "calibrator can give any probability.",
                    "Leave the row out with ignore_index.",
                    row=row,
                    option="ignore_index",
                )
        return summary.with_masks(level), self.shape, doublings, notes


def _refuse_short_rows(chunk: Chunk) -> None:
    short = chunk.numbers[~is_distribution(masks_as_zeros(chunk.scores)).cpu()]
    if len(short):
        raise InputError(
            "sums to less than 1, and this method sees a row's sum.",
            'Use method="auto", which ignores it, or divide each row by its sum.',
            row=int(short[0]),
            option="method",
        )


def read(
    source: Any, labels: Any, weights: Any, groups: Any, options: Options, rank: int
) -> Sample:
    """One process's rows. Without labels, `source` yields batches."""
    if labels is None and hasattr(source, "label_ids"):
        source, labels = from_trainer(source)
    if labels is not None:
        source = [(source, labels, weights, groups)]
    elif weights is not None or groups is not None or isinstance(source, Tensor | np.ndarray):
        raise TypeError(
            "fit needs labels, unless it is given batches, which bring their own labels, weights "
            "and groups."
        )
    found, first_group = Sample(options, rank), rank * _NUMBERS_A_PROCESS
    for number, item in enumerate(with_progress(source, "Reading", options.progress, unit="batch")):
        if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
            raise TypeError(
                "Without labels, fit takes batches of (logits, labels), which may go on with "
                f"sample_weight and groups, and batch {number} is a {type(item).__name__}."
            )
        with prefixing(place_name(0, number)):
            batch = Batch(options, *item)
            shape = Shape(batch.num_classes, batch.binary, batch.grouped_by == "groups")
            found.expect(shape, batch.grouped_by)
            for chunk in batch.chunks():
                found.add(batch, chunk, (rank, number), first_group)
        found.device, first_group = batch.scores.device, first_group + batch.shape[0]
    return found
