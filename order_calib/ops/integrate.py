import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib import reference
from order_calib.reference import network, quadrature
from order_calib.runtime import checks
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh


class Packed(NamedTuple):
    """A network as the kernels take it. See csrc/core/integrand.h."""

    parameters: Tensor
    shift: Tensor | None
    options: tuple[int, ...]  # network.OPTIONS


class Fusable(torch.nn.Module, abc.ABC):
    """An integrand that may be able to run in the kernels."""

    @abc.abstractmethod
    def pack(self, upper: Tensor, context: Tensor | None) -> Packed | None:
        """This network in the type of `upper`, or None if it has to be called."""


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
    again, so memory does not grow with `steps`, and raises if its values have changed.

    Args:
        integrand: Called as `g(t)` or `g(t, context)`, where `t` has one more leading axis than the
            limits. An `oc.nn.Integrand` of the sizes that it names runs in one kernel. Anything
            else runs in chunks of PyTorch, with gradients for all that it uses.
        upper: The upper limits. Half types give a float32 result.
        lower: The lower limits, which broadcast with `upper`.
        context: Features for each integral, along one more trailing axis.
        steps: From 1 to 4096. The rule has one more node than that.

    >>> integrate(torch.cos, torch.tensor([0.0, torch.pi / 2]))
    tensor([0., 1.])
    """
    if isinstance(integrand, Fusable):
        upper, lower, context = checks.prepare_limits(upper, lower, context, steps)
        packed = integrand.pack(upper, context)
        if packed is not None:
            inputs: Sequence[Any] = upper, lower, packed.parameters, packed.shift
            return dispatch(INTEGRATE, inputs, (steps, *packed.options))[0]
    return reference.integrate(integrand, upper, lower, context=context, steps=steps)


class Integrate(Op):
    name = "integrate"
    input_schema = "Tensor upper, Tensor lower, Tensor parameters, Tensor? shift"
    option_schema = f"int steps, {network.OPTION_SCHEMA}"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        out = fresh(inputs[0])
        _launch(backend, inputs, options, out=out)
        return (out,)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        upper, lower, parameters, shift = saved
        results = {
            "grad_upper": fresh(upper),
            "grad_lower": fresh(lower),
            "grad_parameters": parameters.new_zeros(parameters.shape) if wanted[2] else None,
            "grad_shift": fresh(shift) if wanted[3] else None,
        }
        _launch(backend, saved, options, grad=grad.contiguous(), **results)
        return tuple(results.values())

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        upper, lower, parameters, shift = inputs
        steps, *layers = options
        integrand = network.unpack(parameters, *layers)
        return (reference.integrate(integrand, upper, lower, context=shift, steps=steps),)


def _launch(
    backend: Backend | None, inputs: Tensors, options: Options, **others: Tensor | None
) -> None:
    if backend is None or inputs[0].numel() == 0:
        return
    upper, lower, parameters, shift = inputs
    steps, *layers = options
    backend.launch(
        "integrate",
        upper.device,
        count=upper.numel(),
        nodes=steps + 1,
        rule=quadrature.rule_for(steps, upper),
        upper=upper.contiguous(),
        lower=lower.contiguous(),
        parameters=parameters.contiguous(),
        shift=None if shift is None else shift.contiguous(),
        **dict(zip(network.OPTIONS, layers, strict=True)),
        **others,
    )


INTEGRATE = Integrate()
