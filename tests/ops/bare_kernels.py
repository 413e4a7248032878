"""Runs every baseline kernel without torch or NumPy, and prints the backends and a digest.

The argument is the folder that holds the native module.
"""

import array
import hashlib
import importlib
import random
import sys

DTYPE_CODES = {"f": 0, "d": 1, "i": 6, "q": 7}


def main(folder):
    sys.path.append(folder)
    backends = dict(importlib.import_module("_native").cpu_backends())
    rng, tensors = random.Random(0), []

    def tensor(kind, count, values=None):
        numbers = values or [rng.random() if kind in "fd" else 0 for _ in range(count)]
        tensors.append(array.array(kind, numbers))
        return tensors[-1].buffer_info()[0], DTYPE_CODES[kind]

    def run(name, *args):
        entry = getattr(backends["cpu"], name)
        if size := entry(2, 0, 0, 0, 0, *args):
            scratch = array.array("B", bytes(size + 64))
            entry(2, 0, 0, -(-scratch.buffer_info()[0] // 64) * 64, size, *args)

    for kind in "fd":
        for width in (3, 100, 1000, 5000):
            rows, count = 9, 9 * width
            x, m, grad, out, grad_x, grad_m = (tensor(kind, count) for _ in range(6))
            order = tensor("i", count)
            for kernel, used in [
                (4, (x, m, order, None, out, None)),
                (5, (x, m, order, grad, grad_x, grad_m)),
            ]:
                views = [t and (*t, width, 1, 1) for t in used]
                run("rows", kernel, rows, 1, width, True, False, (0, 1, 0), *views)

            head = tensor("q", 2 * rows), *(tensor(kind, n * rows) for n in (2, 1, 1))
            run("top", rows, width, 2, x, head[0])
            run("tail", rows, width, 2, x, *head, None, tensor(kind, count), None, None, None)
            run(
                "tail",
                rows,
                width,
                2,
                x,
                *head,
                grad,
                *(tensor(kind, n * rows) for n in (width, 2, 1, 1)),
            )
            table = (rows, 1, width, 4, 0, 0.25, x, tensor(kind, rows), tensor(kind, 12))
            run("lookup", *table, None, tensor(kind, count), None)
            run("lookup", *table, grad, tensor(kind, count), tensor(kind, 12))

        for tanh in (False, True):
            network = (100, 3, 4, 4, tanh, *(tensor(kind, n) for n in (6, 100, 100, 33)), None)
            run("integrate", *network, None, tensor(kind, 100), None, None, None, None)
            run("integrate", *network, grad, None, *(tensor(kind, n) for n in (100, 100, 33)), None)
    print(*backends, hashlib.sha256(b"".join(tensors)).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
