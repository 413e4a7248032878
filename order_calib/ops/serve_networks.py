import operator

from order_calib.ops import layers, rows
from order_calib.reference import modules
from order_calib.runtime import torch_private
from order_calib.runtime.backends import ask
from order_calib.runtime.dispatch import register
from order_calib.runtime.op import Draw, Op, Options, Runner, Samples, Tensors, Wanted, fresh


class ServeNetworks(Op):
    """`maps.Ensemble` on whole rows with classes last.

    `weights` holds the log-slope and the centre, and then each member's layers in turn. Only the
    CPU has this kernel, where it takes under half the time of one batch of products.
    """

    name = "serve_networks"
    input_schema = "Tensor x, Tensor weights"
    option_schema = "int[] hidden, int members, bool sees_sorted, float spread, float share"

    def supports(self, inputs: Tensors, options: Options) -> bool:
        x = inputs[0]
        hidden = tuple(options[0])
        return layers.may_fuse(hidden) and bool(
            ask(x.device, "serves_networks", width=operator.index(x.shape[-1]), hidden=hidden)
        )

    def supports_backward(self, saved: Tensors, options: Options, wanted: Wanted) -> bool:
        return False

    def forward(
        self, backend: Runner, inputs: Tensors, options: Options, training: bool
    ) -> Tensors:
        x, weights = inputs
        hidden, members, sees_sorted, spread, share = options
        out = fresh(x, weights.dtype)
        width = x.shape[-1]
        if backend is not None:
            backend.launch(
                "serve_networks",
                x.device,
                outer=x.numel() // width,
                inner=1,
                width=width,
                hidden=hidden,
                members=members,
                sees_sorted=sees_sorted,
                spread=spread,
                share=share,
                weights=weights,
                **rows.views(x.shape, x.ndim - 1, {"x": x, "out": out}),
            )
        return (out,)

    def reference(self, inputs: Tensors, options: Options) -> Tensors:
        x, weights = inputs
        hidden, members, sees_sorted, spread, share = options
        seen = modules.features(x, x.shape[-1] if sees_sorted else 0)[0]
        slope = weights[0].exp()
        seen = modules.without_masks((seen * slope - weights[1]) / spread)
        mean = modules.mean_slopes(seen, weights[2:], members, hidden)
        return (modules.map_rows(x, (1 - share + share * mean) * slope, None, False, True),)

    def samples(self, draw: Draw) -> Samples:
        members = [t for _ in range(2) for t in layers.dense(layers.sample(draw, 10, 20, 10))]
        weights = torch_private.flattened([draw(2), *members]).detach()
        yield (draw(5, 10).detach(), weights), ([20], 2, True, 3.0, 0.5)


SERVE_NETWORKS = register(ServeNetworks())
