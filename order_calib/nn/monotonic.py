from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from order_calib.nn.integrand import Integrand
from order_calib.nn.layers import Hidden, mlp
from order_calib.ops.monotonic import monotonic
from order_calib.reference.monotonic import Result
from order_calib.runtime import checks, torch_private

# Where the integrand has faded, a unit of noise moves a flow's sample by 1 / (_FLOOR * scale).
_FLOOR = 0.01


class Monotonic(nn.Module):
    """The monotonic network of Wehenkel and Louppe (2019): `scale * ∫₀ˣ (g + floor) + offset`.

    `g` is an `Integrand`. With a context, a second perceptron of it gives the offset and the
    scale's logarithm. Call it as `f(x)` or `f(x, context)`, where `context` has one more trailing
    axis than `x`. The integral runs over panels that do not move with `x`, so the result never
    decreases, in floating point and whatever the weights. Past about ±16,384 it is a line. The
    buffer `floor` makes it reach every value. It is 0.01, or 0 in weights stored without one.

    Args:
        hidden: The widths of the hidden layers. Small networks are fused, as for `Integrand`.
        context_features: The size of the context's last axis.
        steps: The density of the nodes. About `0.4 * steps` lie in each of [0, 1], [1, 2], [2, 4]
            and so on.
        activation: "relu", or "tanh" for a smooth integrand.

    >>> f = Monotonic((10, 10))
    >>> x = torch.linspace(-3, 3, 7)
    >>> torch.allclose(f.inverse(f(x)), x, atol=1e-4)
    True
    """

    floor: Tensor

    def __init__(
        self,
        hidden: Hidden,
        *,
        context_features: int = 0,
        steps: int = 50,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        checks.check_count("steps", steps, 1, checks.MAX_STEPS)
        self.steps = steps
        self.integrand = Integrand(hidden, context_features=context_features, activation=activation)
        if context_features:
            self.net = mlp(context_features, self.integrand.hidden, 2)
        else:
            self.offset_and_log_scale = nn.Parameter(torch.zeros(2))
        self.register_buffer("floor", torch.tensor(_FLOOR))

    # UMNN's weights and those stored up to format version 2 were trained with no floor.
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        weights = [prefix + name for name, _ in self.named_parameters()]
        if all(name in state for name in weights):
            state.setdefault(f"{prefix}floor", state[weights[0]].new_zeros(()))
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "floor"):
            self.register_buffer("floor", next(self.parameters()).new_zeros(()))

    @property
    def hidden(self) -> tuple[int, ...]:
        return self.integrand.hidden

    @property
    def context_features(self) -> int:
        return self.integrand.context_features

    @property
    def activation(self) -> str:
        return self.integrand.activation

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self._run("value", "x", x, context)

    def derivative(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The exact derivative of `forward` in `x`. Its logarithm is a flow's log-determinant."""
        return self._run("derivative", "x", x, context)

    def with_derivative(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`forward` and `derivative`, from one pass."""
        both = self._run("both", "x", x, context)
        return both[0], both[1]

    def inverse(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        """The point nearest to zero whose image is `y`, or NaN where there is none.

        It takes one pass, and has two derivatives.
        """
        return self._run("inverse", "y", y, context)

    def transform(self, context: Tensor | None = None, *, cache_size: int = 0) -> Transform:
        """This map under one `context`, as an elementwise `torch.distributions.Transform`.

        >>> from torch.distributions import Normal, TransformedDistribution
        >>> flow = TransformedDistribution(Normal(0.0, 1.0), Monotonic(8).transform().inv)
        >>> flow.log_prob(flow.sample((5,))).shape
        torch.Size([5])
        """
        if context is not None:
            checks.check_context(context)
        return MonotonicTransform(self, context, cache_size)

    def _run(self, result: Result, name: str, x: Tensor, context: Tensor | None) -> Tensor:
        checks.check_count("steps", self.steps, 1, checks.MAX_STEPS)
        (x,), context = checks.prepare_inputs({name: x}, context)
        if isinstance(self.integrand, Integrand):
            self.integrand.check_context(context)
        if context is not None and context.shape[-1] == 0:
            context = None
        if context is None or not hasattr(self, "net"):
            checks.check_same_device("the module", self.offset_and_log_scale, name, x)
            affine = self.offset_and_log_scale.to(x.dtype)
            if context is not None:
                affine = affine.expand(*context.shape[:-1], 2)
        else:
            affine = self.net(context)
        return monotonic(self.integrand, result, self.steps, x, affine, self.floor.to(x), context)


class _Inverse(torch_private.InverseTransform):
    """torch's own forgets what it inverts when it is pickled or copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.inv, "inv")


class MonotonicTransform(Transform):
    """What `Monotonic.transform` returns. It follows the module's weights as they change."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = +1

    def __init__(self, module: Monotonic, context: Tensor | None, cache_size: int = 0) -> None:
        super().__init__(cache_size=cache_size)
        self.module = module
        self.context = context

    @property
    def inv(self) -> Transform:
        return _Inverse(self)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return MonotonicTransform(self.module, self.context, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        return self.module(x, self.context)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.module.inverse(y, self.context)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.module.derivative(x, self.context).log()

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the log-determinant from one pass, under the name that zuko calls."""
        y, derivative = self.module.with_derivative(x, self.context)
        return y, derivative.log()

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        if self.context is None:
            return shape
        return torch.broadcast_shapes(shape, self.context.shape[:-1])

    inverse_shape = forward_shape
