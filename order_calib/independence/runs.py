"""Finds runs of neighbouring rows that err together, as the pixels of an image do."""

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.independence.traits import Traits, scrambled

# Neighbouring stretches of rows are alike if their errors correlate by this many standard errors.
_SIGNIFICANT = 3.5
# A block is this many times the longest such stretch, so that few runs straddle two blocks.
_STRETCHES_A_BLOCK = 8
FEWEST_BLOCKS = 10
_CONFIDENCE_BINS, _CLASS_SIGNS = 10, 6
# Rows are sorted by confidence if it turns at so few of them, or follows their place so closely.
_TURNS_IF_SORTED, _TREND_IF_SORTED = 0.01, 0.6
# They are sorted by class if each class has no more runs than this.
_RUNS_IF_SORTED = 2


def blocks(traits: Traits) -> Tensor | None:
    """Each row's block of neighbours, or None if neighbours are no more alike than other rows."""
    count, stretch = len(traits.label), max(map(_longest_stretch, _errors(traits)))
    if not stretch or _is_sorted_by_confidence(traits.lead):
        return None

    # Each cut is made where the rows change most, in the middle half of its window.
    length = max(min(stretch * _STRETCHES_A_BLOCK, count // FEWEST_BLOCKS), 2)
    changes = functional.pad(traits.point.diff(dim=0).norm(dim=1), (1, 0))
    first = length - length // 4
    windows = changes[first:].unfold(0, length // 2, length)
    cuts = first + length * torch.arange(len(windows), device="cpu") + windows.argmax(1)
    return torch.bucketize(torch.arange(count, device="cpu"), cuts, right=True)


def _errors(traits: Traits) -> list[Tensor]:
    """How often rows err and toward which classes, less what the order of sorted rows explains."""
    wrong = (traits.label != traits.prediction).double()[:, None]
    confidence = traits.lead.argsort(stable=True).argsort()
    edges = traits.lead[confidence % -(-len(wrong) // _CONFIDENCE_BINS) == 0].sort().values
    wrong = _centred(wrong, torch.bucketize(traits.lead, edges))
    sorted_by = [classes for classes in (traits.label, traits.prediction) if _is_sorted(classes)]
    if sorted_by:
        return [_centred(wrong, sorted_by[0])]
    bits = torch.arange(_CLASS_SIGNS, device="cpu")
    signs = [scrambled(1 + t)[:, None] >> bits & 1 for t in (traits.label, traits.prediction)]
    toward = (signs[0] - signs[1]).double()
    return [wrong, toward - toward.mean(0)]


def _is_sorted_by_confidence(lead: Tensor) -> bool:
    steps = lead.diff().sign()
    steps = steps[steps != 0]
    ranks = torch.stack(
        [lead.unique(return_inverse=True)[1], torch.arange(len(lead), device="cpu")]
    )
    seldom_turns = (steps.diff() != 0).sum() < _TURNS_IF_SORTED * len(steps)
    return bool(seldom_turns or ranks.double().corrcoef()[0, 1].abs() > _TREND_IF_SORTED)


def _is_sorted(classes: Tensor) -> bool:
    distinct = len(classes.unique())
    runs = 1 + int((classes.diff() != 0).sum())
    return runs <= _RUNS_IF_SORTED * distinct and runs <= len(classes) / 4


def _centred(values: Tensor, kinds: Tensor) -> Tensor:
    _, kinds, counts = kinds.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, kinds, values)
    return values - (sums / counts[:, None])[kinds]


def _longest_stretch(sums: Tensor) -> int:
    """The longest power of two at which a stretch's errors tell of the next one's, or 0."""
    longest, length = 0, 1
    while len(sums) >= 2 * FEWEST_BLOCKS:
        products = (sums[1:] * sums[:-1]).sum(1)
        if products.sum() > _SIGNIFICANT * products.norm():
            longest = length
        sums, length = sums[: len(sums) // 2 * 2].unflatten(0, (-1, 2)).sum(1), 2 * length
    return longest
