"""What two rows have in common if they are not independent."""

import torch
from torch import Tensor

from order_calib.independence.traits import Traits, scrambled

_CONFIDENCE_BINS, _CLASS_SIGNS = 10, 6
# Rows are sorted by class if each class has no more runs than this, and runs are so long.
_RUNS_IF_SORTED, _SHORTEST_RUN = 2, 4


def errors(traits: Traits) -> list[Tensor]:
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


def _is_sorted(classes: Tensor) -> bool:
    distinct = len(classes.unique())
    runs = 1 + int((classes.diff() != 0).sum())
    return runs <= _RUNS_IF_SORTED * distinct and runs <= len(classes) / _SHORTEST_RUN


def _centred(values: Tensor, kinds: Tensor) -> Tensor:
    _, kinds, counts = kinds.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, kinds, values)
    return values - (sums / counts[:, None])[kinds]
