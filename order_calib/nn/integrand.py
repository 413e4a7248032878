import torch
from torch import Tensor, nn

from order_calib.nn.layers import MAX_WIDTH, Hidden, bare_layers, hidden_widths, mlp
from order_calib.ops.integrand import Fusable
from order_calib.reference.network import positive
from order_calib.runtime import checks, torch_private

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh}


class Integrand(Fusable):
    """A positive perceptron of one variable and a context, which `oc.integrate` has kernels for.

    It ends in `elu(z) + 1`. Call it as `g(t)` or `g(t, context)`, where `context` has one more
    trailing axis than `t`.

    Args:
        hidden: The widths of the hidden layers. Small networks are fused, as docs/kernels.md
            lists.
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
        (t,), context = checks.prepare_inputs({"t": t}, context)
        self.check_context(context)
        inputs = t.unsqueeze(-1)
        if context is not None:
            inputs = torch.cat([inputs, context.expand(*t.shape, -1)], -1)
        return positive(self.net(inputs).squeeze(-1))

    def check_context(self, context: Tensor | None) -> None:
        features = 0 if context is None else context.shape[-1]
        if features != self.context_features:
            received = "None" if context is None else tuple(context.shape)
            raise ValueError(
                f"The last axis of context must hold the integrand's {self.context_features} "
                f"context_features, and context is {received}."
            )

    def bare_layers(self, like: Tensor, context: Tensor | None) -> list[Tensor] | None:
        if not torch_private.are_untouched([self], [Integrand]):
            return None
        self.check_context(context)
        widths = 1 + self.context_features, *self.hidden, 1
        return bare_layers(self.net, widths, like, _ACTIVATIONS[self.activation])
