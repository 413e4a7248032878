"""Reads a fit's batches into one summary of a bounded size, in one process or several."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from order_calib.fitting import masks
from order_calib.fitting.options import Options
from order_calib.fitting.progress import with_progress
from order_calib.fitting.summary import Summary, kept_ranks, logits_of
from order_calib.independence import Traits, scrambled
from order_calib.labelled import Batch, Chunk, Resemblance
from order_calib.reference.weak_order import MASK_LEVEL

# Small parts are joined as they come, so that they do not pin the heap between large batches.
_PARTS_TO_JOIN = 32
# The sample is cut back once it is this many times its size.
_SLACK = 1.5
# Each process numbers its rows and its first axes from its rank times this.
_NUMBERS_A_PROCESS = 2**40


class Shape(NamedTuple):
    num_classes: int
    binary: bool
    has_groups: bool


@dataclasses.dataclass
class Collected:
    """A fair sample of the rows so far, and what must be judged on all of them."""

    options: Options
    shape: Shape | None = None
    grouped_by: str | None = None
    rows: int = 0
    parts: list[Summary] = dataclasses.field(default_factory=list)
    # No row with a higher ticket can be in the sample.
    last_ticket: int = 2**63 - 1
    resemblance: Resemblance = dataclasses.field(default_factory=Resemblance)
    low_scores: masks.LowScores = dataclasses.field(default_factory=masks.LowScores)
    # The lowest score that a label has, and its place.
    lowest_label: tuple[float, tuple[int, ...]] = (math.inf, ())

    def expect(self, shape: Shape | None, grouped_by: str | None) -> None:
        if self.shape and shape and self.shape != shape:
            if self.shape.has_groups != shape.has_groups:
                raise ValueError("Some batches have groups and others have none. Give them to all.")
            widths = [1 if s.binary else s.num_classes for s in (self.shape, shape)]
            raise ValueError(f"Every batch must have the same width, and there are {widths}.")
        self.shape, self.grouped_by = self.shape or shape, self.grouped_by or grouped_by

    def add(self, batch: Batch, chunk: Chunk, place: tuple[int, int], first_group: int) -> None:
        self.resemblance = self.resemblance.with_chunk(batch, chunk)
        if batch.dtype == torch.float16:  # its minimum is a mask at any level
            chunk = chunk._replace(scores=torch.threshold(chunk.scores, MASK_LEVEL, -math.inf))
        if not batch.probabilities and chunk.scores.amin() <= masks.LOW:
            self._note_low_scores(batch, chunk, place)

        first = self.rows + place[0] * _NUMBERS_A_PROCESS
        numbers = torch.arange(first, first + len(chunk.numbers), device="cpu")
        tickets = scrambled(scrambled(numbers + 1) ^ self.options.seed % 2**63)
        self.rows += len(tickets)
        if not (chosen := tickets <= self.last_ticket).all():
            chunk, tickets = Chunk(*(t[chosen.to(t.device)] for t in chunk)), tickets[chosen]
        if not len(tickets):
            return
        traits = Traits.of(batch, chunk)
        if batch.grouped_by != "groups":
            traits.group.add_(first_group)
        places = torch.cat(
            [tickets.new_tensor(place).expand(len(tickets), 2), chunk.numbers[:, None]], 1
        )
        ranks = kept_ranks(batch.num_classes, self.options.head)
        keep_whole = self.options.family(batch.num_classes).needs_whole_rows
        self.parts.append(
            Summary.of(
                batch, chunk, ranks, keep_whole, places=places, tickets=tickets, traits=traits
            )
        )
        limit = self.options.most_rows(batch.num_classes)
        if sum(map(len, self.parts)) > _SLACK * limit:
            self._cut(limit)
        elif len(self.parts) >= _PARTS_TO_JOIN:
            # Earlier parts are larger, and are left alone until the later ones outgrow them.
            recent = next(
                i
                for i, part in enumerate(self.parts[:-1])
                if i == len(self.parts) - 2 or len(part) <= sum(map(len, self.parts[i + 1 :]))
            )
            self.parts[recent:] = [Summary.join(self.parts[recent:])]

    def _note_low_scores(self, batch: Batch, chunk: Chunk, place: tuple[int, int]) -> None:
        logits = logits_of(batch, chunk)
        self.low_scores.add(logits)
        if batch.multilabel:
            at_labels = torch.where(chunk.labels == 1, logits, math.inf).amin(1)
        else:
            at_labels = logits.gather(1, chunk.labels[:, None])[:, 0]
        lowest, row = at_labels.min(0)
        self.lowest_label = min(
            self.lowest_label, (float(lowest), (*place, int(chunk.numbers[int(row)])))
        )

    def _cut(self, limit: int) -> None:
        tickets = torch.cat([part.tickets for part in self.parts])
        if len(tickets) > limit:
            self.last_ticket = int(tickets.kthvalue(limit).values)
            for i, part in enumerate(self.parts):
                self.parts[i] = part[part.tickets <= self.last_ticket]

    def merge(self, other: "Collected") -> None:
        self.expect(other.shape, other.grouped_by)
        self.rows, self.parts = self.rows + other.rows, self.parts + other.parts
        self.resemblance += other.resemblance
        self.low_scores.merge(other.low_scores)
        self.lowest_label = min(self.lowest_label, other.lowest_label)

    def finish(self) -> tuple[Summary, Shape, int]:
        """The sample, its shape, and the doublings of its mask level."""
        if self.shape is None or not self.parts:
            raise ValueError(
                "There are no rows to fit: none were given, or all are ignored or have weight 0."
            )
        self.resemblance.check(self.options.probabilities)
        self._cut(self.options.most_rows(self.shape.num_classes))
        summary, self.parts = Summary.join(self.parts), []
        doublings = self.low_scores.mask_doublings(self.rows, float(summary.top.median()))
        level, (lowest, place) = MASK_LEVEL * 2.0**doublings, self.lowest_label
        if lowest <= level:
            raise ValueError(
                f"{row_name(place)} has its label on a masked logit (-inf, or {level:g} or less), "
                "which no calibrator can give any probability. Leave the row out with ignore_index."
            )
        return summary.with_masks(level), self.shape, doublings


def row_name(place: Sequence[int]) -> str:
    rank, batch, row = place
    return f"Rank {rank}: " * bool(rank) + f"Batch {batch}: " * bool(batch) + f"Row {row}"


def read(
    source: Iterable[Any], options: Options, rank: int
) -> tuple[Collected, torch.device | None]:
    """One process's rows, and the device that they were on."""
    found, device, first_group = Collected(options), None, rank * _NUMBERS_A_PROCESS
    for number, item in enumerate(with_progress(source, "Reading", options.progress, unit="batch")):
        if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
            raise TypeError(
                "Without labels, fit takes batches of (logits, labels), which may go on with "
                f"sample_weight and groups, and batch {number} is a {type(item).__name__}."
            )
        try:
            batch = Batch(*item, **options.reading)
            found.expect(
                Shape(batch.num_classes, batch.binary, batch.grouped_by == "groups"),
                batch.grouped_by,
            )
            options.check_width(batch.num_classes)
            for chunk in batch.chunks():
                found.add(batch, chunk, (rank, number), first_group)
        except ValueError as error:
            raise ValueError(f"Batch {number}: {error}" if number else str(error)) from None
        device, first_group = batch.device, first_group + batch.shape[0]
    return found, device
