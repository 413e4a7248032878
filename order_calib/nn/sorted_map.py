"""What every module shares that scales the gaps of a sorted row."""

from torch import Tensor

from order_calib.nn.served import Map
from order_calib.ops.map_head import map_head
from order_calib.ops.map_rows import map_rows
from order_calib.ops.sort import sort
from order_calib.ops.top import top
from order_calib.runtime import checks


def useful_head(head: int | None, num_classes: int) -> int | None:
    """A head that covers the row is a full sort."""
    return head if head is not None and head < num_classes else None


class SortedMap(Map):
    """Sorts each row or its head, asks `slopes` how to scale each gap, and writes the row back."""

    # Whether the largest result is 0, with a margin over the next. Otherwise it is the largest
    # logit.
    zero_top = False

    def __init__(self, num_classes: int, dim: int, head: int | None) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 1, checks.MAX_CLASSES)
        if head is not None:
            checks.check_count("head", head, 1, checks.MAX_HEAD)
        self.num_classes = num_classes
        self.dim = dim
        self.head = useful_head(head, num_classes)

    def slopes(self, x: Tensor, values: Tensor, indices: Tensor) -> Tensor:
        """The slope below each of the sorted `values`. With a head, the last is the tail's."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        dim = checks.check_rows("x", x, self.dim)
        checks.check_classes(x, dim, self.num_classes)
        checks.check_module(self, x)
        return self.map_along(x, dim)

    def map_along(self, x: Tensor, dim: int) -> Tensor:
        if dim == x.ndim - 1:
            return self.map(x.contiguous()).contiguous()
        return self.map(x.movedim(dim, -1).contiguous()).movedim(-1, dim).contiguous()

    def map(self, x: Tensor) -> Tensor:
        """The results for checked rows, with classes last."""
        if self.head is None:
            values, indices = sort(x)
        else:
            indices = top(x, self.head)
            values = x.gather(-1, indices).to(checks.result_type(x))
        return self.write(x, self.slopes(x, values, indices), indices, softplus=False)

    def write(self, x: Tensor, m: Tensor, order: Tensor | None, *, softplus: bool) -> Tensor:
        """Scales the gaps of `x` by `m`. The arguments are those of `map_rows` or `map_head`."""
        # The kernels trust these two, and a hook or a replaced network may have changed them.
        shape = x.shape if order is None else order.shape
        dtype = checks.result_type(x)
        if m.shape != shape or m.dtype != dtype:
            m = m.to(dtype).expand(shape)
        checks.check_same_device("the module", m, "its input", x)
        if order is None or self.head is None:
            return map_rows(x, m, order, softplus=softplus, zero_top=self.zero_top)
        return map_head(x, m, order, softplus=softplus, zero_top=self.zero_top)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, dim={self.dim}, head={self.head}"
