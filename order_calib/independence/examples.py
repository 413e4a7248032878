from typing import NamedTuple

import torch
from torch import Tensor

from order_calib.independence import copies, runs
from order_calib.independence.errors import errors
from order_calib.independence.traits import Traits
from order_calib.labelled import Batch


class Examples(NamedTuple):
    numbers: Tensor  # each row's example, from 0 to `total - 1`
    total: int
    # What joined rows: any of "groups", "the first axis", "copies" and "runs of neighbours".
    joined_by: tuple[str, ...]


def find_examples(traits: Traits, grouped_by: str | None) -> Examples:
    """Joins rows, which must stand in the order that they came in. See `Batch.grouped_by`."""
    if grouped_by == "groups":
        return _numbered(traits.group, [grouped_by])
    original = copies.originals(traits)
    kept, place = original.unique(return_inverse=True)
    reasons = ["copies"] if len(kept) < len(original) else []
    traits = traits.at(kept) if reasons else traits

    along_axis = len(traits.group.unique()) if grouped_by else 0
    if along_axis < runs.FEWEST_BLOCKS:
        blocks = runs.blocks(traits)
        # A few long sequences of independent rows are no reason to give up on a fit.
        if blocks is None:
            return _numbered(place, reasons)
        if along_axis < 2:
            return _numbered(blocks[place], [*reasons, "runs of neighbours"])
    return _numbered(traits.group[place], [*reasons, "the first axis"])


def _numbered(names: Tensor, reasons: list[str]) -> Examples:
    distinct, numbers = names.unique(return_inverse=True)
    return Examples(numbers, len(distinct), tuple(reasons) if len(distinct) < len(names) else ())


def design_effect(traits: Traits, examples: Examples, weights: Tensor) -> float:
    """How many rows tell as much as one independent row: from 1 up to the size of an example."""
    if not examples.joined_by or examples.total < 2:
        return 1.0
    effects = [1.0]
    for each in errors(traits):
        weighted = each * weights[:, None]
        sums = weighted.new_zeros(examples.total, each.shape[1]).index_add(
            0, examples.numbers, weighted
        )
        effects.append(
            float((sums.var(0).sum() * examples.total / weighted.square().sum()).nan_to_num(1))
        )
    return max(effects)


def examples_of(batch: Batch) -> Examples:
    """The examples of the rows that `batch.chunks()` yields, of which there must be one."""
    parts = [Traits.of(batch, chunk) for chunk in batch.chunks()]
    return find_examples(Traits._make(map(torch.cat, zip(*parts, strict=True))), batch.grouped_by)
