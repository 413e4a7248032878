"""What every module shares that scales the gaps of a sorted row."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib import checks
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.sort import sort
from order_calib.ops.tail import tail
from order_calib.ops.top import top
from order_calib.reference.weak_order import MARGIN, MASK_LEVEL, just_under

# Where softplus is 1.
UNIT_SLOPE = math.log(math.e - 1)


def useful_head(head: int | None, num_classes: int) -> int | None:
    """A head that covers the row is a full sort."""
    return head if head is not None and head < num_classes else None


class SortedMap(nn.Module):
    """Sorts each row or its head, asks `slopes` how to scale each gap, and writes the row back."""

    # Whether the largest result is 0, with a margin over the next. Otherwise it is the largest
    # logit.
    zero_top = False

    def __init__(self, num_classes: int, dim: int, head: int | None) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 1, checks.MAX_CLASSES)
        if head is not None:
            checks.check_count("head", head, 1, checks.MAX_HEAD)
        self.num_classes, self.dim = num_classes, dim
        self.head = useful_head(head, num_classes)

    def slopes(self, x: Tensor, values: Tensor, indices: Tensor) -> Tensor:
        """The slope below each of the sorted `values`. With a head, the last is the tail's."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        dim = checks.check_rows("x", x, self.dim)
        checks.check_classes(x, dim, self.num_classes)
        checks.check_module(self, x)
        x = x.movedim(dim, -1)
        if self.head is None:
            values, indices = sort(x)
            out = self._walk(x, values, indices, self.slopes(x, values, indices))
        else:
            indices = top(x, self.head)
            values = x.gather(-1, indices).to(checks.result_type(x))
            slopes = self.slopes(x, values, indices)
            in_place = torch.arange(self.head, device=x.device).expand_as(indices)
            heights = self._walk(values, values, in_place, slopes)
            out = tail(x, indices, heights, slopes[..., -1:], values[..., -1:])
        return out.movedim(-1, dim).contiguous()

    def _walk(self, x: Tensor, values: Tensor, indices: Tensor, slopes: Tensor) -> Tensor:
        first = values[..., :1]
        offset = torch.full_like(first, -MARGIN) if self.zero_top else first
        m = torch.cat([slopes[..., :-1], offset], -1)
        out = cumsum_unsort(functional.threshold(values, MASK_LEVEL, -math.inf), indices, m)
        if self.zero_top:
            out = torch.where((x == first) & (out == offset), 0.0, out)
        return restore_masks(out, x)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, dim={self.dim}, head={self.head}"


def restore_masks(out: Tensor, x: Tensor) -> Tensor:
    """Makes the finite masks of `x`, which are -inf in `out`, finite again, with probability 0.

    People choose a finite mask so that `0 * mask` is not NaN.
    """
    lowest = out.detach().nan_to_num(neginf=torch.finfo(out.dtype).max).amin(-1, keepdim=True)
    return torch.maximum(out, torch.minimum(x.detach(), just_under(lowest) - 1024))


def without_masks(logits: Tensor) -> Tensor:
    """What a network sees of a row: bounded, with the lowest other logit in place of each mask."""
    live = logits > MASK_LEVEL
    bounded = logits.clamp(max=-MASK_LEVEL)
    lowest = torch.where(live, bounded, -MASK_LEVEL).amin(-1, keepdim=True)
    return torch.where(live, bounded, lowest)
