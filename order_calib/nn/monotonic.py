from collections.abc import Callable

import torch
from torch import Tensor, nn

from order_calib import checks
from order_calib.nn.integrand import Integrand
from order_calib.nn.layers import Hidden, mlp
from order_calib.ops.integrate import integrate

_MAX_TURNS = 1000


class Monotonic(nn.Module):
    """The monotonic network of Wehenkel and Louppe (2019): `scale * ∫₀ˣ g + offset`.

    `g` is an `Integrand`. With a context, a second perceptron of it gives the offset and the
    scale's logarithm. Call it as `f(x)` or `f(x, context)`. The result increases with `x` up to the
    quadrature's error; `Diagonal` increases exactly.

    >>> f = Monotonic((10, 10))
    >>> x = torch.linspace(-3, 3, 7)
    >>> torch.allclose(f.inverse(f(x)), x, atol=1e-4)
    True
    """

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

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        integral = integrate(self.integrand, x, context=context, steps=self.steps)
        offset, scale = self._affine(integral, context)
        return scale * integral + offset

    def derivative(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The derivative in `x`, in closed form. Its logarithm is a flow's log-determinant."""
        slope = self.integrand(x, context)
        return self._affine(slope, context)[1] * slope

    def inverse(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        """A point whose image is `y`, or NaN where there is none. It has two derivatives.

        The search reads values on the host, so it waits for the device and does not compile.
        """
        y, _, context = checks.prepare_limits(y, 0.0, context, self.steps)
        with torch.no_grad():
            x = _solve(lambda x: self(x, context), y)
        found = x.isfinite()
        root, target = torch.where(found, x, 0.0), torch.where(found, y, 0.0)
        if torch.is_grad_enabled():
            # Newton steps of no length: each gives the root one more order of its derivatives.
            slope = self.derivative(root, context).detach().clamp(min=torch.finfo(x.dtype).tiny)
            for _ in range(2):
                miss = target - self(root, context)
                root = root + (miss - miss.detach()) / slope
        return torch.where(found, root, torch.nan)

    def _affine(self, like: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        if context is None or not self.integrand.context_features:
            offset, log_scale = self.offset_and_log_scale.to(like.dtype).unbind(-1)
        else:
            offset, log_scale = self.net(context.to(like.dtype)).unbind(-1)
        return offset, log_scale.exp()


def _solve(f: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """Brackets a root of `f(x) - y` by moving away from zero, then narrows the bracket."""
    info = torch.finfo(y.dtype)
    near, far = torch.zeros_like(y), torch.ones_like(y)
    start = f(near)
    side = (y - start).sign()

    def excess(distance: Tensor) -> Tensor:
        return (f(distance * side) - y) * side

    short, over = -(y - start).abs(), excess(far)
    while (searching := (over < 0) & y.isfinite() & (far < info.max)).any():
        near, short = torch.where(searching, far, near), torch.where(searching, over, short)
        far = torch.where(searching, (far * far.sqrt().clamp(min=2)).clamp(max=info.max), far)
        over = excess(far)
    found = (over >= 0) & y.isfinite()

    # The Illinois method, with every fourth step a bisection, which bounds its worst case.
    was_short = torch.zeros_like(found)
    x = far
    for turn in range(_MAX_TURNS):
        share = (short / (short - over)).nan_to_num(0.5) if turn % 4 < 3 else 0.5
        guess = near + (far - near) * share
        active = found & (far - near > info.eps * far) & (over != 0)
        if not active.any():
            break
        miss = excess(guess)
        x = torch.where(active, guess, x)
        # Closer than this, the function's own rounding decides.
        miss = torch.where(miss.abs() <= info.eps * (y.abs() + start.abs()), 0.0, miss)
        is_short, is_over = active & (miss < 0), active & ~(miss < 0)
        near, far = torch.where(is_short, guess, near), torch.where(is_over, guess, far)
        short = torch.where(is_short, miss, torch.where(was_short, short, short / 2))
        over = torch.where(is_over, miss, torch.where(was_short & is_short, over / 2, over))
        was_short = is_short
    return torch.where(found, x * side, torch.nan)
