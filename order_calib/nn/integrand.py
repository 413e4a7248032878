from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from order_calib.nn.layers import MAX_WIDTH, Dense, Hidden, hidden_widths, mlp
from order_calib.ops.integrate import Fusable, Packed
from order_calib.reference.network import fits_kernels, positive
from order_calib.runtime import checks, torch_private
from order_calib.runtime.precision import without_autocast

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh}


class Integrand(Fusable):
    """A positive perceptron of one variable and a context, which `oc.integrate` has kernels for.

    It ends in `elu(z) + 1`. Call it as `g(t)` or `g(t, context)`, where `context` has one more
    trailing axis than `t`.

    Args:
        hidden: The widths of the hidden layers. One or two of up to 128 units are fused, and on a
            CPU three. With tanh it is one or two of up to 64.
        context_features: The size of the context's last axis.
        activation: "relu", or "tanh" for a smooth integrand.

    >>> Integrand((10, 10), context_features=3)(torch.zeros(5), torch.zeros(5, 3)).shape
    torch.Size([5])
    """

    def __init__(
        self, hidden: Hidden, *, context_features: int = 0, activation: str = "relu"
    ) -> None:
        super().__init__()
        checks.check_count("context_features", context_features, 0, MAX_WIDTH)
        checks.check_choice("activation", activation, tuple(_ACTIVATIONS))
        self.hidden = hidden_widths(hidden)
        self.context_features = context_features
        self.activation = activation
        self.net = mlp(1 + context_features, self.hidden, 1, _ACTIVATIONS[activation])

    def forward(self, t: Tensor, context: Tensor | None = None) -> Tensor:
        t, _, context = checks.prepare_limits(t, 0.0, context, 1)
        self.check_context(context)
        inputs = t.unsqueeze(-1)
        if context is not None:
            inputs = torch.cat([inputs, context], -1)
        return positive(self.net(inputs).squeeze(-1))

    def check_context(self, context: Tensor | None) -> None:
        if (0 if context is None else context.shape[-1]) != self.context_features:
            received = "None" if context is None else tuple(context.shape)
            raise ValueError(
                f"The last axis of context must hold the integrand's {self.context_features} "
                f"context_features, and context is {received}."
            )

    def pack(self, upper: Tensor, context: Tensor | None) -> Packed | None:
        if not fits_kernels(self.hidden, self.activation, upper) or not self._is_as_built():
            return None
        self.check_context(context)
        layers = [layer for layer in self.net if isinstance(layer, Dense)]
        checks.check_same_device("the integrand", layers[0].weight, "its input", upper)
        first, *rest = (t.to(upper.dtype) for layer in layers for t in (layer.weight, layer.bias))
        shift = None
        if context is not None:
            with without_autocast(upper):
                shift = functional.linear(context, first[:, 1:])
        parameters = torch.cat([first[:, 0], *(t.flatten() for t in rest)])
        return Packed(parameters, shift, (self.activation == "tanh", *self.hidden, 0, 0)[:4])

    def _is_as_built(self) -> bool:
        """Whether the kernels compute what a call would: nothing is swapped or hooked."""
        kinds: list[Any] = [Dense, _ACTIVATIONS[self.activation]] * len(self.hidden) + [Dense]
        layers: list[Any] = list(self.net)
        return (
            type(self).forward is Integrand.forward
            and [type(layer).forward for layer in layers] == [kind.forward for kind in kinds]
            and [layer.out_features for layer in layers[::2]] == [*self.hidden, 1]
            and layers[0].in_features == 1 + self.context_features
            and not any(torch_private.has_forward_hooks(m) for m in [self, self.net, *layers])
        )
