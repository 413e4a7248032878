"""The op under `oc.nn.Monotonic`. csrc/core/monotonic.h describes its tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from order_calib.ops.equal_rows import equal_rows
from order_calib.ops.integrate import Fusable
from order_calib.reference import monotonic as reference
from order_calib.reference import network, panels, quadrature
from order_calib.runtime.backends import Backend
from order_calib.runtime.dispatch import Gradients, Op, Options, Tensors, dispatch, fresh

# kCrossingSize in csrc/core/panels.h.
_CROSSING_SIZE = 8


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
    packed = integrand.pack(x, context) if isinstance(integrand, Fusable) else None
    if packed is None:
        return reference.monotonic(integrand, result, steps, x, affine, floor, context, rows)
    inputs: Sequence[Any] = x, affine, packed.parameters, packed.shift, rows, floor
    return dispatch(MONOTONIC, inputs, (result, steps, *packed.options))[0]


class Monotonic(Op):
    name = "monotonic"
    input_schema = (
        "Tensor x, Tensor affine, Tensor parameters, Tensor? shift, Tensor? rows, Tensor floor"
    )
    option_schema = f"str result, int steps, {network.OPTION_SCHEMA}"

    def forward(
        self, backend: Backend | None, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x = inputs[0]
        out = x.new_empty((2, *x.shape)) if options[0] == "both" else fresh(x)
        crossings = x.new_empty((*x.shape, _CROSSING_SIZE)) if training else None
        _launch(backend, inputs, options, out=out, crossings=crossings)
        return (out,) if crossings is None else (out, crossings)

    def backward(
        self,
        backend: Backend | None,
        grad: Tensor,
        saved: Tensors,
        options: Options,
        wanted: Sequence[bool],
    ) -> Gradients:
        *inputs, crossings = saved
        x, affine, parameters, shift, *_ = inputs
        results: dict[str, Any] = {
            "grad_x": fresh(x),
            "grad_affine": x.new_empty((*x.shape, 2)) if wanted[1] else None,
            "grad_parameters": parameters.new_zeros(parameters.shape) if wanted[2] else None,
            "grad_shift": x.new_empty((*x.shape, shift.shape[-1])) if wanted[3] else None,
        }
        _launch(backend, inputs, options, grad=grad.contiguous(), crossings=crossings, **results)
        for_x, for_affine, for_parameters, for_shift = results.values()
        for_affine = for_affine.sum_to_size(affine.shape) if wanted[1] else None
        for_shift = for_shift.sum_to_size(shift.shape) if wanted[3] else None
        return for_x, for_affine, for_parameters, for_shift, None, None

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, affine, parameters, shift, rows, floor = inputs
        result, steps, *layers = options
        integrand = network.unpack(parameters, *layers)
        return (reference.monotonic(integrand, result, steps, x, affine, floor, shift, rows),)


def _launch(
    backend: Backend | None, inputs: Tensors, options: Options, **others: Tensor | None
) -> None:
    x, affine, parameters, shift, rows, floor = inputs
    if backend is None or x.numel() == 0:
        return
    result, steps, *layers = options
    backend.launch(
        "monotonic",
        x.device,
        count=x.numel(),
        result=result,
        x=x.contiguous(),
        affine=affine.contiguous(),
        floor=floor,
        parameters=parameters.contiguous(),
        shift=None if shift is None else shift.contiguous(),
        rows=None if rows is None else rows.contiguous(),
        **panels.grid_for(steps)._asdict(),
        **dict(zip(network.OPTIONS, layers, strict=True)),
        **others,
    )


MONOTONIC = Monotonic()
