"""Reads a fit's batches into one sample of a bounded size, in one process or several."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from order_calib.data.arrays import joined, selected
from order_calib.data.errors import InputError, prefixing
from order_calib.data.huggingface import from_trainer
from order_calib.data.reader import Batch, Chunk
from order_calib.data.resemblance import Resemblance, is_distribution, masks_as_zeros
from order_calib.fitting import masks
from order_calib.fitting.options import Options
from order_calib.fitting.progress import with_progress
from order_calib.fitting.summary import Summary, place_name
from order_calib.reference.weak_order import MASK_LEVEL

# The sample is cut back once it has grown past its size by this share.
_SLACK = 0.5
# This share of the sample is divided evenly among the labels, so that rare ones stay in it.
_RESERVED = 0.25
# Each process numbers its first axes from its rank times this.
_NUMBERS_A_PROCESS = 2**40


class Layout(NamedTuple):
    """What all batches must have in common."""

    num_classes: int
    binary: bool
    has_groups: bool


class Sample:
    """The rows so far, and what must be judged on all of them.

    Each row draws a ticket. The sample holds the lowest of each stratum, which is a label, and then
    the lowest of the rest. In the end each stratum is weighted up to all that it was.
    """

    def __init__(self, options: Options, rank: int) -> None:
        self.options = options
        self.rows = 0
        self.layout: Any = None
        self.grouped_by: str | None = None
        self.device: torch.device | None = None
        self.resemblance = Resemblance()
        self.notes: list[str] = []  # for the report
        self._low_scores = masks.LowScores()
        self._draws = np.random.default_rng([options.seed % 2**64, rank])
        self._parts: list[Summary] = []
        # The lowest score that a label has, with its process, batch and row.
        self._lowest_label = math.inf, 0, 0, 0

    def expect(self, layout: Layout, grouped_by: str | None) -> None:
        self.grouped_by = self.grouped_by or grouped_by
        if self.layout is None:
            self.layout = layout
            self._limit = self.options.most_rows(layout.num_classes)
            strata = layout.num_classes + self.options.multilabel
            self._reserve = int(_RESERVED * self._limit / strata)
            # For each stratum: its weight so far, and the highest ticket that can be in the sample.
            self._totals = torch.from_numpy(np.zeros(strata if self._reserve else 1))
            self._last_tickets = self._totals + 1
        if layout.has_groups != self.layout.has_groups:
            raise InputError("Some batches have groups and others have none. Give them to all.")
        if layout != self.layout:
            widths = [1 if own.binary else own.num_classes for own in (self.layout, layout)]
            raise InputError(f"Every batch must have the same width, and there are {widths}.")

    def add(self, batch: Batch, chunk: Chunk, place: tuple[int, int], first_group: int) -> None:
        """`place` is the process and the batch. Its first axis is numbered from `first_group`."""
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
        chosen = tickets <= self._last_tickets[strata]
        if not chosen.any():
            return
        if not chosen.all():
            chunk = selected(chunk, chosen)
        places = torch.cartesian_prod(*chunk.numbers.new_tensor(place)[:, None], chunk.numbers)
        part = Summary.of(batch, chunk, self.options, places, tickets[chosen], strata[chosen])
        if batch.grouped_by != "groups":
            part.traits.group.add_(first_group)
        # Small parts are joined as they come, so that they do not pin the heap between batches.
        while self._parts and len(self._parts[-1].top) <= len(part.top) < self._limit * _SLACK / 2:
            part = joined([self._parts.pop(), part])
        self._parts.append(part)
        if sum(len(part.top) for part in self._parts) > self._limit * (1 + _SLACK):
            self._cut()

    def _strata(self, labels: Tensor) -> Tensor:
        if not self._reserve:
            return labels.new_zeros(len(labels))
        if not self.options.multilabel:
            return labels
        # A multi-label row goes by its rarest positive, and the last stratum has none.
        counts = self._totals[:-1] + (labels == 1).sum(0)
        least, rarest = torch.where(labels == 1, counts, math.inf).min(1)
        return torch.where(least < math.inf, rarest, len(counts))

    def _note_low_scores(self, chunk: Chunk, place: tuple[int, int]) -> None:
        self._low_scores.add(chunk.scores)
        if self.options.multilabel:
            at_labels = torch.where(chunk.labels == 1, chunk.scores, math.inf).amin(1)
        else:
            at_labels = chunk.scores.gather(1, chunk.labels[:, None])
        found = float(at_labels.min()), *place, int(chunk.numbers[int(at_labels.argmin())])
        self._lowest_label = min(self._lowest_label, found)

    def _cut(self) -> None:
        tickets = torch.cat([part.tickets for part in self._parts])
        strata = torch.cat([part.strata for part in self._parts])
        last_reserved = torch.zeros_like(self._totals)
        if self._reserve:
            sizes = strata.bincount(minlength=len(self._totals))
            ends = (sizes.cumsum(0) - sizes + self._reserve - 1).clamp(max=len(tickets) - 1)
            by_stratum = tickets[(strata + tickets).argsort()]
            last_reserved = torch.where(sizes < self._reserve, 1, by_stratum[ends])
        reserved_first = torch.where(tickets <= last_reserved[strata], 0, tickets)
        self._last_tickets = last_reserved.clamp(min=reserved_first.kthvalue(self._limit).values)
        for i, part in enumerate(self._parts):
            self._parts[i] = selected(part, part.tickets <= self._last_tickets[part.strata])

    def merge(self, other: "Sample") -> None:
        if not other.rows:
            return
        self.expect(other.layout, other.grouped_by)
        self.rows += other.rows
        self._parts += other._parts
        self._totals += other._totals
        self.resemblance = self.resemblance.plus(other.resemblance)
        self._low_scores.merge(other._low_scores)
        self._lowest_label = min(self._lowest_label, other._lowest_label)

    def finish(self) -> tuple[Summary, int]:
        """The sample, and the doublings of its mask level."""
        self.resemblance.check(self.options.probabilities)
        is_sampled = self.rows > self._limit
        if is_sampled:
            self._cut()
        summary = joined(self._parts)
        self._parts.clear()
        if is_sampled:
            weights = summary.traits.weight
            strata = summary.strata
            weights *= (self._totals / strata.bincount(weights, len(self._totals)))[strata]
            self.notes.append(
                f"Fitted on a random sample of {len(weights)} of the {self.rows} rows, which "
                "keeps rare labels. max_rows sets its size."
            )
        doublings = self._low_scores.mask_doublings(self.rows, float(summary.top.median()))
        level = MASK_LEVEL * 2.0**doublings
        lowest, rank, batch, row = self._lowest_label
        if lowest <= level:
            with prefixing(place_name(rank, batch)):
                raise InputError(
                    f"has its label on a masked logit (-inf, or {level:g} or less), which no "
                    "calibrator can give any probability.",
                    "Leave the row out with ignore_index.",
                    row=row,
                    option="ignore_index",
                )
        return summary.with_masks(level), doublings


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
    sample = Sample(options, rank)
    first_group = rank * _NUMBERS_A_PROCESS
    for number, item in enumerate(with_progress(source, "Reading", options.progress, unit="batch")):
        if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
            raise TypeError(
                "Without labels, fit takes batches of (logits, labels), which may go on with "
                f"sample_weight and groups, and batch {number} is a {type(item).__name__}."
            )
        with prefixing(place_name(0, number)):
            batch = Batch(options, *item)
            options.check_width(batch.num_classes)
            layout = Layout(batch.num_classes, batch.binary, batch.grouped_by == "groups")
            sample.expect(layout, batch.grouped_by)
            for chunk in batch.chunks():
                sample.add(batch, chunk, (rank, number), first_group)
        sample.device = batch.scores.device
        first_group += batch.shape[0]
    return sample
