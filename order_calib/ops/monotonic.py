"""The op under `oc.nn.Monotonic`. csrc/core/monotonic.h describes its tensors."""

import functools
from typing import Any

from torch import Tensor

from order_calib.ops import integrand as integrands
from order_calib.ops import layers
from order_calib.ops.equal_rows import equal_rows
from order_calib.reference import monotonic as reference
from order_calib.reference import network as networks
from order_calib.reference import panels, quadrature
from order_calib.runtime.backends import ask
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


def monotonic(
    integrand: quadrature.Function,
    result: reference.Result,
    steps: int,
    x: Tensor,
    affine: Tensor,
    floor: Tensor,
    context: Tensor | None,
) -> Tensor:
    """The twin of `reference.monotonic.monotonic`, for arguments that have been checked."""
    rows = None if context is None else equal_rows(context).expand(x.shape)
    inputs = x, affine, floor, rows, context
    if fused := integrands.dispatch_fused(MONOTONIC, integrand, context, inputs, (result, steps)):
        return fused[0]
    return reference.monotonic(integrand, result, steps, x, affine, floor, context, rows)


class Monotonic(Op):
    name = "monotonic"
    input_schema = (
        f"Tensor x, Tensor affine, Tensor floor, Tensor? rows, Tensor? context, {layers.SCHEMA}"
    )
    option_schema = f"str result, int steps, {integrands.OPTION_SCHEMA}"

    def supports(self, inputs: Tensors, options: Options) -> bool:
        return integrands.has_kernel(inputs[0], options)

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, _, _, _, context, *network = inputs
        result = options[0]
        out = x.new_empty((2, *x.shape)) if result == "both" else fresh(x)
        shift = integrands.find_shift(context, network)
        crossings = x.new_empty((*x.shape, ask(x.device, "crossing_size"))) if training else None
        _launch(backend, (*inputs, shift, crossings), options, out=out)
        return out, shift, crossings

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x, affine, _, _, context, *network, _, _ = saved
        for_x = fresh(x)
        wants_affine = wanted[1]
        for_affine = x.new_empty((*x.shape, 2)) if wants_affine else None
        launch = functools.partial(
            _launch, backend, saved, options, grad_x=for_x, grad_affine=for_affine
        )
        inward = integrands.launch_backward(launch, grad, context, network, wanted, x.shape)
        if for_affine is not None:
            for_affine = integrands.summed_to(for_affine, affine)
        return for_x, for_affine, None, None, *inward

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, affine, floor, rows, context, *network = inputs
        result, steps, _, tanh = options
        integrand = networks.integrand(network, tanh)
        shift = networks.shift_of(context, network[0])
        return (reference.monotonic(integrand, result, steps, x, affine, floor, shift, rows),)

    def samples(self, draw: Draw) -> Samples:
        for network, *options in integrands.sample_networks(draw, 0):
            floor = draw(1).detach().exp()[0]
            for result in ("both", "inverse"):
                yield (draw(3), draw(2), floor, None, None, *network), (result, 20, *options)


def _launch(backend: Runner, saved: Tensors, options: Options, **fields: Any) -> None:
    x, affine, floor, rows, _, *network, shift, crossings = saved
    result, steps, *_ = options
    integrands.launch(
        backend,
        "monotonic",
        network,
        options,
        shift,
        count=x.numel(),
        result=result,
        x=x.contiguous(),
        affine=affine.contiguous(),
        floor=floor,
        rows=None if rows is None else rows.contiguous(),
        crossings=crossings,
        **panels.grid_for(steps)._asdict(),
        **fields,
    )


MONOTONIC = register(Monotonic())
