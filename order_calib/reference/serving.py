"""The default calibrator, from scores to logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.reference import head as heads
from order_calib.reference import rank_slopes
from order_calib.reference.curve import LEAST_PROBABILITY, is_valid
from order_calib.reference.rank_slopes import Sizes, Weights
from order_calib.reference.repair import repair
from order_calib.reference.rows import sort
from order_calib.reference.weak_order import (
    MARGIN,
    MASK_DEPTH,
    MASK_LEVEL,
    just_under,
    with_finite_gradient_of,
)
from order_calib.runtime import checks
from order_calib.runtime.precision import widest_type, without_autocast


def serve_rows(
    x: Tensor,
    knots: Tensor,
    weights: Tensor,
    class_weights: Tensor | None,
    sizes: Sizes,
    head: int | None,
    probabilities: bool,
    mask_level: float,
) -> Tensor:
    """The twin of `ops.serve_rows.serve_rows`, along the last axis."""
    x = x.to(checks.result_type(x))
    largest = torch.finfo(x.dtype).max
    spoiled = ~is_valid(x, probabilities).all(-1, keepdim=True)
    scores = torch.where(spoiled, 0.0, x)
    logits = scores.clamp(min=LEAST_PROBABILITY).log() if probabilities else scores
    masked = logits <= mask_level
    indices = sort(scores.detach())[1] if head is None else heads.top(scores, head)
    values = torch.where(masked, 0.0, logits).gather(-1, indices)
    live = ~masked.gather(-1, indices)

    with without_autocast(x):
        own = None if class_weights is None else class_weights.to(x.dtype)
        unpacked = Weights.unpack(weights.to(x.dtype), sizes)
        slopes = _slopes(values, live, indices, knots, unpacked, own, sizes)
    gaps = torch.where(live[..., 1:], values[..., :-1] - values[..., 1:], 0.0).clamp(max=largest)
    drops = torch.cat([torch.zeros_like(values[..., :1]), gaps * slopes[..., :-1]], -1)
    smooth = -drops.to(widest_type(x)).cumsum(-1).to(x.dtype)
    ranked = scores.detach().gather(-1, indices)
    heights = smooth.detach() - MARGIN
    if not torch.onnx.is_in_onnx_export():
        steps = live[..., 1:] & (ranked[..., 1:] != ranked[..., :-1])
        heights = repair(heights, torch.cat([torch.ones_like(live[..., :1]), steps], -1))
    heights = torch.where(ranked == ranked[..., :1], 0.0, heights)
    heights = with_finite_gradient_of(smooth, heights)

    out = logits
    if head is not None:
        base = heights[..., -1:]
        below = torch.where(masked, 0.0, values[..., -1:] - logits)
        line = base - below.clamp(max=largest) * slopes[..., -1:]
        kept = torch.where(scores < ranked[..., -1:], torch.minimum(line, just_under(base)), base)
        out = with_finite_gradient_of(line, kept)
    out = out.scatter(-1, indices, heights)
    # A mask stays as it is, or goes under every other result.
    lowest = torch.where(masked, 0.0, out.detach()).amin(-1, keepdim=True)
    out = torch.where(masked, torch.minimum(x.detach(), just_under(lowest) - MASK_DEPTH), out)
    return torch.where(spoiled, math.nan, out)


def _slopes(
    values: Tensor,
    live: Tensor,
    indices: Tensor,
    knots: Tensor,
    weights: Weights,
    class_weights: Tensor | None,
    sizes: Sizes,
) -> Tensor:
    """The slope under each rank. With a head, the last is that of the tail."""
    ranks, ramp_knots = knots.split([sizes.segments + 1, sizes.row_ramps])
    shape = values.shape
    width = values.shape[-1]
    values, live, indices = (t.reshape(-1, width) for t in (values, live, indices))
    depths = rank_slopes.known_depths(
        values[:, :1] - values.index_select(1, ranks), live.index_select(1, ranks)
    )
    features = rank_slopes.features_of(
        depths, indices[:, : sizes.class_gaps + 1], ramp_knots, weights
    )
    factors = rank_slopes.factors(rank_slopes.log_factors(features, weights, class_weights))
    slopes = factors * features.secants * weights.log_slope.exp()
    segments = segment_under(ranks, torch.arange(width, device=ranks.device))
    return slopes.index_select(1, segments).reshape(shape)


def segment_under(knot_ranks: Tensor, ranks: Tensor) -> Tensor:
    """The segment that holds the gap under each of `ranks`. The last one has no end."""
    return (knot_ranks[1:-1] <= ranks[:, None]).sum(1)


def evidence(logits: Tensor, log_softness: Tensor | float) -> Tensor:
    """Log-probabilities that level off at a floor, so that no mask or far tail moves the rest."""
    return functional.softplus(logits.clamp(min=MASK_LEVEL).log_softmax(-1) - log_softness)


def corrected(logits: Tensor, correction: Sequence[Tensor | None]) -> Tensor:
    """Applies the tensors of a `maps.ClassStage` and then a shift, where they are given."""
    softness, bias, diagonal, mixing, shift = (
        t if t is None else t.to(logits.dtype) for t in correction
    )
    out = logits
    if not (softness is None or bias is None or diagonal is None):
        seen = evidence(logits, softness)
        out = out + bias + diagonal * seen
        if mixing is not None:
            with without_autocast(logits):
                out = out + seen @ mixing.T
    if shift is not None:
        out = out + shift[0]
    return out if out is logits else torch.where(logits <= MASK_LEVEL, logits, out)
