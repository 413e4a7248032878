import functools
from typing import Any

from torch import Tensor

from order_calib import reference
from order_calib.ops import integrand as integrands
from order_calib.ops import layers
from order_calib.reference import network as networks
from order_calib.reference import quadrature
from order_calib.runtime import checks
from order_calib.runtime.dispatch import register
from order_calib.runtime.op import (
    Draw,
    Gradients,
    Op,
    Options,
    Runner,
    Samples,
    Tensors,
    Wanted,
    fresh,
)


def integrate(
    integrand: quadrature.Function,
    upper: Tensor | float,
    lower: Tensor | float = 0.0,
    *,
    context: Tensor | None = None,
    steps: int = 50,
) -> Tensor:
    """Integrates an elementwise function between each pair of limits, by Clenshaw-Curtis.

    The gradients for the limits follow Leibniz's rule. The backward pass evaluates the integrand
    again, so memory does not grow with `steps`, and it notices if the values have changed.

    Args:
        integrand: Called as `g(t)` or `g(t, context)`, where `t` has one more leading axis than the
            limits. An `oc.nn.Integrand` of the sizes that it names runs in one kernel. Anything
            else runs in chunks of PyTorch, with gradients for all that it uses.
        upper: The upper limits. Half types give a float32 result.
        lower: The lower limits, which broadcast with `upper`.
        context: Features for each integral, along one more trailing axis.
        steps: From 1 to 4096. The rule has one more node than that.

    >>> import torch
    >>> integrate(torch.cos, torch.tensor([0.0, torch.pi / 2]))
    tensor([0., 1.])
    """
    upper, lower, context = checks.prepare_limits(upper, lower, context, steps)
    inputs = upper, lower, context
    if fused := integrands.dispatch_fused(INTEGRATE, integrand, context, inputs, (steps,)):
        return fused[0]
    return reference.integrate(integrand, upper, lower, context=context, steps=steps)


class Integrate(Op):
    name = "integrate"
    input_schema = f"Tensor upper, Tensor lower, Tensor? context, {layers.SCHEMA}"
    option_schema = f"int steps, {integrands.OPTION_SCHEMA}"

    def supports(self, inputs: Tensors, options: Options) -> bool:
        return integrands.has_kernel(inputs[0], options)

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        upper, _, context, *network = inputs
        out = fresh(upper)
        shift = integrands.find_shift(context, network)
        _launch(backend, (*inputs, shift), options, out=out)
        return out, shift

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        upper, lower, context, *network, _ = saved
        for_upper, for_lower = fresh(upper), fresh(lower)
        launch = functools.partial(
            _launch, backend, saved, options, grad_upper=for_upper, grad_lower=for_lower
        )
        inward = integrands.launch_backward(launch, grad, context, network, wanted, upper.shape)
        return for_upper, for_lower, *inward

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        upper, lower, context, *network = inputs
        steps, _, tanh = options
        integrand = networks.integrand(network, tanh)
        shift = networks.shift_of(context, network[0])
        return (reference.integrate(integrand, upper, lower, context=shift, steps=steps),)

    def samples(self, draw: Draw) -> Samples:
        for network, *options in integrands.sample_networks(draw, 2):
            yield (draw(3), draw(3), draw(3, 2), *network), (20, *options)


def _launch(backend: Runner, saved: Tensors, options: Options, **fields: Any) -> None:
    if backend is None:
        return
    upper, lower, _, *network, shift = saved
    steps = options[0]
    integrands.launch(
        backend,
        "integrate",
        network,
        options,
        shift,
        count=upper.numel(),
        nodes=steps + 1,
        rule=quadrature.rule_for(steps, upper),
        upper=upper.contiguous(),
        lower=lower.contiguous(),
        **fields,
    )


INTEGRATE = register(Integrate())
