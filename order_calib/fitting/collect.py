"""Reads a fit's batches into one summary, in one process or several."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from order_calib.fitting.calibrator import strict_log
from order_calib.fitting.summary import Summary, kept_ranks
from order_calib.fitting.validation import with_progress
from order_calib.labelled import Batch, is_distribution, refuse_rows
from order_calib.reference.weak_order import MASK_LEVEL

# Fewer single logits than this can all lie between 0 and 1 by chance.
_ROWS_TO_SUSPECT = 20
# Small parts are joined as they come, so that they do not pin the heap between large batches.
_PARTS_TO_JOIN = 32


class Shape(NamedTuple):
    num_classes: int
    binary: bool


@dataclasses.dataclass
class Collected:
    shape: Shape | None = None
    parts: list[Summary] = dataclasses.field(default_factory=list)
    all_distributions: bool = True

    def expect(self, shape: Shape | None) -> None:
        if None not in (self.shape, shape) and self.shape != shape:
            widths = [1 if s.binary else s.num_classes for s in (self.shape, shape) if s]
            raise ValueError(f"Every batch must have the same width, and there are {widths}.")
        self.shape = self.shape or shape


@dataclasses.dataclass
class Collector:
    reading: dict[str, Any]  # the keywords of Batch
    head: int | None
    keep_whole: bool
    check_width: Callable[[int], None]
    progress: bool | None
    device: torch.device | None = None

    def collect(self, source: Iterable[Any], group: Any) -> tuple[Summary, Shape]:
        found = self._read(source) if group is None else self._read_everywhere(source, group)
        if found.shape is None or not found.parts:
            raise ValueError(
                "There are no rows to fit: none were given, or all are ignored or have weight 0."
            )
        summary = Summary.join(found.parts)
        telling = not found.shape.binary or len(summary) >= _ROWS_TO_SUSPECT
        if found.all_distributions and telling and not self.reading["probabilities"]:
            rule = "lies between 0 and 1" if found.shape.binary else "is non-negative and sums to 1"
            raise ValueError(
                f"Every row {rule}, so these are probabilities: pass probabilities=True."
            )
        return summary, found.shape

    def _read(self, source: Iterable[Any]) -> Collected:
        found, recent = Collected(), []
        shown = with_progress(source, "Reading", self.progress, unit="batch", delay=1)
        for number, item in enumerate(shown):
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise TypeError(
                    "Without labels, fit takes batches of (logits, labels) or (logits, labels, "
                    f"sample_weight), and batch {number} is a {type(item).__name__}."
                )
            try:
                for part in self._summarise(Batch(*item, **self.reading), found):
                    recent.append(part)
                    if len(recent) == _PARTS_TO_JOIN:
                        found.parts.append(Summary.join(recent))
                        recent.clear()
            except ValueError as error:
                raise ValueError(f"Batch {number}: {error}" if number else str(error)) from None
        found.parts += recent
        return found

    def _summarise(self, batch: Batch, found: Collected) -> Iterator[Summary]:
        found.expect(Shape(batch.num_classes, batch.binary))
        self.check_width(batch.num_classes)
        self.device = batch.device
        ranks = kept_ranks(batch.num_classes, self.head)
        for scores, labels, weights, numbers in batch.chunks():
            masked = scores.gather(1, labels[:, None])[:, 0] <= MASK_LEVEL
            refuse_rows({"has its label on a masked logit.": masked.cpu()}, numbers)
            if found.all_distributions:
                in_range = (
                    (scores >= 0) & (scores <= 1) if batch.binary else is_distribution(scores)
                )
                found.all_distributions = bool(in_range.all())
            logits = strict_log(scores) if batch.probabilities else scores
            yield Summary.of(logits, labels, weights, ranks, self.keep_whole)

    def _read_everywhere(self, source: Iterable[Any], group: Any) -> Collected:
        # A rank with bad rows still takes part, so that the others raise too and do not hang.
        own: Collected | Exception
        try:
            own = self._read(source)
        except (TypeError, ValueError) as error:
            own = error
        shards: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(shards, own, group)
        found = Collected()
        for rank, shard in enumerate(shards):
            if isinstance(shard, Exception):
                raise type(shard)(f"Rank {rank}: {shard}")
            found.expect(shard.shape)
            found.parts += shard.parts
            found.all_distributions &= shard.all_distributions
        return found


def batches(
    model: nn.Module, loader: Iterable[Any], *, next_token: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs `model` over `loader`, and yields the `(logits, labels)` batches that `fit` takes.

    Each call is made in eval mode, without gradients, on the model's device. Every submodule gets
    its own mode back before the batch is yielded, so stopping early leaves the model as it was.

    Args:
        model: Returns logits, or an object with `.logits`.
        loader: Yields `(*inputs, labels)`, or mappings of keyword inputs with a "labels" entry.
        next_token: For a causal language model, with classes last: pairs each position's logits
            with the next label. Labels then default to "input_ids", and positions that
            "attention_mask" hides get the label -100.
    """
    device = next(model.parameters(), torch.empty(0)).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    for item in loader:
        args, keywords, labels = _split(item, next_token)
        modes = [(module, module.training) for module in model.modules()]
        try:
            with torch.no_grad():
                out = model.eval()(*map(moved, args), **{k: moved(v) for k, v in keywords.items()})
        finally:
            for module, training in modes:
                module.training = training
        logits = getattr(out, "logits", out)
        if next_token:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
            if (mask := keywords.get("attention_mask")) is not None:
                labels = labels.masked_fill((mask[..., :-1] == 0) | (mask[..., 1:] == 0), -100)
        yield logits, labels
        del out, logits  # or two batches would be held during the next call


def _split(item: Any, next_token: bool) -> tuple[list[Any], dict[str, Any], Tensor]:
    if isinstance(item, Mapping):
        keywords = dict(item)
        labels = keywords.pop("labels", keywords.get("input_ids") if next_token else None)
        if labels is not None:
            return [], keywords, labels
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return list(item[:-1]), {}, item[-1]
    elif isinstance(item, Tensor) and next_token:
        return [item], {}, item
    raise TypeError(
        'The loader must yield (inputs, labels) or mappings with a "labels" entry, and it gave a '
        f"{type(item).__name__} without labels."
    )
