"""Runs every baseline kernel without torch or NumPy, and prints the backends and a digest.

The argument is the folder that holds the native module.
"""

import array
import hashlib
import importlib
import random
import sys

DTYPES = {"f": "float32", "d": "float64", "i": "int32", "q": "int64"}


class Tensor(array.array):
    dtype = property(lambda self: DTYPES[self.typecode])

    def data_ptr(self):
        return self.buffer_info()[0]


def main(folder):
    sys.path.append(folder)
    backends = dict(importlib.import_module("_native").cpu_backends())
    rng, tensors = random.Random(0), []

    def make(kind, **counts):
        for count in counts.values():
            tensors.append(
                Tensor(kind, [rng.random() if kind in "fd" else 0 for _ in range(count)])
            )
        return dict(zip(counts, tensors[-len(counts) :], strict=True))

    def run(name, **fields):
        entry = getattr(backends["cpu"], name)
        if size := entry(fields, 2, 0, 0, 0, 0):
            scratch = Tensor("B", bytes(size + 64))
            entry(fields, 2, 0, 0, -(-scratch.data_ptr() // 64) * 64, size)

    for kind in "fd":
        for width in (3, 100, 1000, 5000):
            rows, count = 9, 9 * width
            x, grad = make(kind, x=count), make(kind, grad=count)
            layout = {"outer": rows, "inner": 1, "width": width}
            forward = x | make(kind, m=count, out=count) | make("i", order=count)
            backward = forward | grad | make(kind, out=count, grad_m=count)
            for kernel, used in [
                ("order_preserving", forward),
                ("order_preserving_backward", backward),
            ]:
                views = {name: (t, width, 1, 1) for name, t in used.items()}
                run("rows", kernel=kernel, classes_last=True, softplus=True, **layout, **views)

            head = {"rows": rows, "width": width, "k": 2} | x | make("q", indices=2 * rows)
            run("top", **head)
            head |= make(kind, m=2 * rows) | make("i", order=2 * rows)
            run("head", **head, **make(kind, out=count))
            run("head", **head, **grad, **make(kind, out=count, grad_m=2 * rows))
            run("features", rows=rows, width=width, **x, **make(kind, out=count))
            table = layout | {"panels": 4, "step": 0.25} | x | make(kind, top=rows, table=12)
            for kernel in ("lookup", "temper"):
                run(kernel, **table, **make(kind, out=count))
                run(kernel, **table, **grad, **make(kind, out=count, grad_table=12))

        module = {"outer": 9, "inner": 1, "width": 3, "hidden": [4]} | make(kind, kept=64)
        layers = {"weight": 12, "bias": 4, "last_weight": 12, "last_bias": 3}
        module["parameters"] = list(make(kind, **layers).values())
        used = make(kind, x=27, out=27, grad=27)
        views = {name: (t, 3, 1, 1) for name, t in used.items()}
        run("map_network", **module, **views | {"grad": None})
        run("map_network", **module, **views, grad_parameters=make(kind, **layers).values())

        for tanh, width, nodes in [(False, 4, 3), (True, 4, 3), (False, 40, 40)]:
            layers = {"a": width, "b": width, "c": width**2, "d": width, "e": width, "f": 1}
            network = {"count": 100, "hidden": [width, width], "tanh": tanh}
            network["layers"] = list(make(kind, **layers).values())
            sums = {"grad_layers": list(make(kind, **layers).values()), "sums_parameters": True}

            rule = {"nodes": nodes} | make(kind, rule=2 * nodes)
            limits = make(kind, upper=100, lower=100)
            run("integrate", **network, **rule, **limits, **make(kind, out=100))
            results = make(kind, grad=100, grad_upper=100, grad_lower=100)
            run("integrate", **network, **rule, **limits, **results, **sums)

            panels = {"first_knot": -9, "step": 1.0, "slope": 1.0, "edge_step": 0.5}
            panels |= make(kind, table=204)
            run("build_table", **network, **rule, **panels)
            run("build_table", **network, **rule, **panels, **make(kind, grad=204), **sums)

            walk = network | {"density": 8, "panel_width": 0.125, "last_edge": 4.0}
            walk |= make(kind, x=100, affine=2, floor=1, crossings=800)
            for result in ("both", "inverse"):
                run("monotonic", result=result, **walk, **make(kind, out=200))
                results = make(kind, grad=200, grad_x=100, grad_affine=200)
                run("monotonic", result=result, **walk, **results, **sums)
        run("equal_rows", rows=50, width=2, **make(kind, x=100), **make("q", first=50))
    print(*backends, hashlib.sha256(b"".join(tensors)).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
