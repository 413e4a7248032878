import functools
from typing import Any

from torch import Tensor

from order_calib.ops import integrand as integrands
from order_calib.ops import layers
from order_calib.ops.integrate import integrate
from order_calib.ops.lookup import LOOKUP, lookup
from order_calib.reference import network as networks
from order_calib.reference import quadrature
from order_calib.reference import table as reference
from order_calib.reference.table import PANEL_STEPS, Panels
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
    fresh_gradients,
)


def diagonal(x: Tensor, integrand: quadrature.Function, dim: int, panels: Panels) -> Tensors:
    """Builds a table from a positive function's means over the panels, and looks `x` up in it.

    It returns the results. Where no gradient is needed, the table follows them.
    """
    if fused := integrands.dispatch_fused(DIAGONAL, integrand, None, (x,), (dim, *panels)):
        return fused
    table = reference.build_table(functools.partial(integrate, integrand), x, panels)
    return lookup(x, table, dim, panels.first_knot, panels.exponent), table


class Diagonal(Op):
    """The kernels `build_table` and `lookup`. As one op they take one node of autograd."""

    name = "diagonal"
    input_schema = f"Tensor x, {layers.SCHEMA}"
    # Those of `lookup` come first.
    option_schema = (
        "int dim, int first_knot, int exponent, int count, float slope, float first_edge, "
        f"float edge_step, {integrands.OPTION_SCHEMA}"
    )

    def supports(self, inputs: Tensors, options: Options) -> bool:
        return integrands.has_kernel(inputs[0], options, "builds_table")

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, *network = inputs
        count = options[3]
        table = x.new_empty((count + 2, 2), dtype=checks.result_type(x))
        _launch(backend, network, table, options)
        return *LOOKUP.forward(backend, (x, table), options[:3], training), table

    def backward(
        self, backend: Runner, grad: Tensor, saved: Tensors, options: Options, wanted: Wanted
    ) -> Gradients:
        x, *network, table = saved
        wants_x, *wants_layers = wanted
        wants_table = any(wants_layers)
        for_x, for_table = LOOKUP.backward(
            backend, grad, (x, table), options[:3], (wants_x, wants_table)
        )
        for_layers = fresh_gradients(network, wants_layers)
        if wants_table:
            _launch(
                backend,
                network,
                table,
                options,
                grad=for_table,
                grad_layers=for_layers,
                sums_parameters=True,
            )
        return for_x, *for_layers

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, *network = inputs
        _, *panels, _, tanh = options
        integrals = functools.partial(quadrature.integrate, networks.integrand(network, tanh))
        table = reference.build_table(integrals, x, Panels(*panels))
        return reference.lookup(x, table, *options[:3]), table

    def samples(self, draw: Draw) -> Samples:
        panels = Panels(-100, -5, 300, 2.0, -4.0, 1 / 32)
        yield (draw(3, 100), *layers.sample(draw, 1, 10, 10, 1)), (1, *panels, [10, 10], True)


def _launch(
    backend: Runner, network: Tensors, table: Tensor, options: Options, **fields: Any
) -> None:
    if backend is None:
        return
    _, first_knot, exponent, count, slope, first_edge, edge_step, _, _ = options
    integrands.launch(
        backend,
        "build_table",
        network,
        options,
        None,
        count=count,
        first_knot=first_knot,
        step=2.0**exponent,
        slope=slope,
        first_edge=first_edge,
        edge_step=edge_step,
        nodes=PANEL_STEPS + 1,
        rule=quadrature.rule_for(PANEL_STEPS, table),
        table=table.contiguous(),
        **fields,
    )


DIAGONAL = register(Diagonal())
