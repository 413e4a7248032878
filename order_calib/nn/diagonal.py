"""Modules that apply one increasing function to every logit."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.nn.integrand import Integrand
from order_calib.nn.layers import Hidden, hidden_widths
from order_calib.nn.served import Map
from order_calib.ops.diagonal import diagonal
from order_calib.ops.lookup import lookup, temper
from order_calib.reference.table import Panels
from order_calib.runtime import checks
from order_calib.runtime.op import in_type

MAX_PANELS = 2**16
# The kernels number knots in float32.
MAX_KNOT = 2**21
MAX_EXPONENT = 100
# The integrand sees the panels' range as (-4, 4), which suits its random first layer.
_REACH = 4


def _checked_knots(first_knot: int, exponent: int) -> tuple[int, int]:
    checks.check_count("first_knot", first_knot, -MAX_KNOT, MAX_KNOT)
    checks.check_count("exponent", exponent, -MAX_EXPONENT, MAX_EXPONENT)
    return first_knot, exponent


class TableMap(Map):
    """A piecewise linear map in weak order: no inversion, and the same set of largest entries."""

    dim: int

    def forward(self, x: Tensor) -> Tensor:
        return self.map_along(x, checks.check_rows("x", x, self.dim))

    def map_along(self, x: Tensor, dim: int) -> Tensor:
        raise NotImplementedError

    def map_for_serving(self, rows: Tensor) -> Tensor:
        """With the top at zero, where softmax cannot merge it with the next."""
        out = self(rows)
        # `amax` is faster, but at a tie it would share the gradient out.
        top = out.max(-1, keepdim=True).values if out.requires_grad else out.amax(-1, keepdim=True)
        return out - top.clamp(min=torch.finfo(out.dtype).min)


class Temperature(TableMap):
    """Temperature scaling (Guo et al., 2017): `x / T`, with `T` learned through its logarithm.

    Unlike a plain division, it never merges the largest logit with the next, and keeps masks.

    >>> Temperature(temperature=2.0)(torch.tensor([4.0, -1e9, 1.0]))
    tensor([ 2.0000e+00, -1.0000e+09,  5.0000e-01], grad_fn=<TemperBackward>)
    """

    def __init__(self, *, dim: int = -1, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim = dim
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, and it is {temperature}.")
        # FSDP refuses a parameter with no axis.
        self.log_temperature = nn.Parameter(torch.tensor([math.log(temperature)]))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Up to format version 2, the parameter was stored with no axis."""
        if (key := f"{prefix}log_temperature") in state and state[key].ndim == 0:
            state[key] = state[key][None]
        super()._load_from_state_dict(state, prefix, *rest)

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.exp().squeeze()

    def map_along(self, x: Tensor, dim: int) -> Tensor:
        log_temperature = in_type(checks.result_type(x), self.log_temperature)
        checks.check_same_device("the module", log_temperature, "x", x)
        return temper(x, log_temperature, dim)


class FrozenDiagonal(TableMap):
    """A `Diagonal` reduced to its table, as `Diagonal.freeze` returns it."""

    # A value and a slope for each panel and for each end. See csrc/core/table.h.
    table: Tensor

    def __init__(self, panels: int, first_knot: int, exponent: int, *, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim
        self.first_knot, self.exponent = _checked_knots(first_knot, exponent)
        checks.check_count("panels", panels, 0, MAX_PANELS + 1)
        self.panels = panels
        self.register_buffer("table", torch.zeros(panels + 2, 2))

    # A table means nothing without its knots, so they travel in the state_dict too.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.first_knot, self.exponent], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.first_knot, self.exponent = _checked_knots(*state.tolist())

    @property
    def bounds(self) -> tuple[float, float]:
        """The range of logits that the panels cover."""
        last_knot = self.first_knot + self.panels
        return math.ldexp(self.first_knot, self.exponent), math.ldexp(last_knot, self.exponent)

    def map_along(self, x: Tensor, dim: int) -> Tensor:
        checks.check_module(self, x)
        table = in_type(checks.result_type(x), self.table)
        return lookup(x, table, dim, self.first_knot, self.exponent)


class Diagonal(TableMap):
    """DIAG (Rahimi et al., 2020): `f(t) = slope * ∫₀ᵗ g` on every logit, for a positive `g`.

    Each call integrates `g` over fixed panels and looks every logit up in the running sum. So the
    map never falls, whatever the weights, and a logit's cost does not depend on the network. A new
    module is `slope * x`. It keeps weak order: no inversion, and the same set of largest entries.

    Args:
        hidden: The widths of the hidden layers of `g`.
        dim: The axis of classes.
        bounds: The range that the panels cover. Beyond it the map continues with `slope`.
        panels: About how many panels there are at most. Their width is a power of two.
        slope: The base slope.

    >>> Diagonal()(torch.tensor([1.5, -2.0, 40.0])).tolist()
    [1.5, -2.0, 40.0]
    """

    def __init__(
        self,
        hidden: Hidden = (10, 10),
        *,
        dim: int = -1,
        bounds: tuple[float, float] = (-32.0, 32.0),
        panels: int = 2048,
        slope: float = 1.0,
        activation: str = "relu",
    ) -> None:
        low, high = bounds
        if not (-math.inf < low < high < math.inf and 0 < slope < math.inf):
            raise ValueError(
                f"bounds must be finite and increasing, and slope positive: bounds is {bounds} and "
                f"slope is {slope}."
            )
        checks.check_count("panels", panels, 1, MAX_PANELS)
        step = max((high - low) / panels, max(-low, high) / MAX_KNOT)
        exponent = min(max(math.ceil(math.log2(step)), -MAX_EXPONENT), MAX_EXPONENT)
        super().__init__()
        self.dim = dim
        self.first_knot, self.exponent = _checked_knots(math.floor(low / 2.0**exponent), exponent)
        self._count = math.ceil(high / 2.0**exponent) - self.first_knot
        self.bounds = (low, high)
        self.panels = panels
        self.slope = slope
        self.hidden = hidden_widths(hidden)
        self.activation = activation
        self.integrand = Integrand(hidden, activation=activation)
        for parameter in self.integrand.net[-1].parameters():
            nn.init.zeros_(parameter)

    def locate_panels(self) -> Panels:
        low, high = self.bounds
        step = 2.0**self.exponent
        unit = (high - low) / (2 * _REACH)
        first_edge = (self.first_knot * step - (low + high) / 2) / unit
        return Panels(
            self.first_knot, self.exponent, self._count, self.slope, first_edge, step / unit
        )

    def map_along(self, x: Tensor, dim: int) -> Tensor:
        return diagonal(x, self.integrand, dim, self.locate_panels())[0]

    def freeze(self) -> FrozenDiagonal:
        """A module that holds only the present table, and gives the same results."""
        frozen = FrozenDiagonal(self._count, self.first_knot, self.exponent, dim=self.dim)
        one_logit = next(self.parameters()).new_zeros(1)
        with torch.no_grad():
            _, frozen.table = diagonal(one_logit, self.integrand, 0, self.locate_panels())
        return frozen


def secants(module: TableMap, knots: Tensor, slope: Tensor | float, shortest: float) -> Tensor:
    """An elementwise map's slopes between knots, as multiples of `slope`. It is 1 at a tie."""
    images = module(knots)
    rises = images[..., :-1] - images[..., 1:]
    gaps = knots[..., :-1] - knots[..., 1:]
    return (rises + shortest) / (gaps * slope + shortest)
