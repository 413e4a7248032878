import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import order_calib as oc
from tests.pytorch.subjects import SUBJECTS, sample
from tests.samples import assert_strict_order, hard_rows, module_gradients, shaken


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.quick(name=["two-halves", "monotonic", "diag", "op", "fit-head", "fit-multilabel"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_one_graph_with_the_kernels_inside_serves_every_batch_size(name):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    module = SUBJECTS[name]()
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for rows in (7, 11):
        x, grad = sample(name, rows), torch.randn(rows, 6)
        close(module_gradients(compiled, x, grad), module_gradients(module, x, grad))
    assert len(graphs) == 2
    has_kernels = oc.backend(x) != "reference" and name not in (
        "integrate-callable",
        "fit-dirichlet",
    )
    assert ("ops.order_calib" in graphs[0]) == has_kernels


@pytest.mark.quick(name=["order_preserving"])
@pytest.mark.parametrize("name", ["order_preserving", "monotonic", "oi-head", "diag"])
def test_derivatives_of_transforms_survive_compilation(name):
    module, x, tangent = SUBJECTS[name](), sample(name), torch.randn(5, 6)

    def both(x):
        pulled = torch.func.grad(lambda x: (module(x) * tangent).sum())(x)
        return torch.func.jvp(module, (x,), (tangent,))[1], pulled

    close(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


def test_inductor_keeps_the_order():
    module, x = shaken(oc.nn.OrderInvariant(40, 8)), hard_rows(40, torch.float32)[:11]
    with torch.no_grad():
        assert_strict_order(x, torch.compile(module, fullgraph=True)(x))


@pytest.mark.slow
def test_inductor_as_the_first_call_of_a_process():
    code = """
import torch, order_calib as oc
model = torch.nn.Sequential(oc.nn.OrderPreserving(9, 4, head=3), oc.nn.Diagonal(4, panels=8))
x = torch.randn(5, 9, requires_grad=True)
out = torch.compile(model, fullgraph=True, dynamic=True)(x)
torch.testing.assert_close((out, *torch.autograd.grad(out, x, x)), (x, x), atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def leaves(*shapes, dtype=torch.float32):
    return [torch.rand(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def order(*shape):
    return torch.rand(shape).argsort()


CALLS = {
    "sort": lambda: (*leaves((3, 5), dtype=torch.bfloat16), 0),
    "order_preserving": lambda: (*leaves((3, 300), (1, 300)), 1, True, True, False),
    "cumsum_unsort": lambda: (*leaves((3, 5)), order(3, 5), *leaves((3, 5)), 1, False, False, True),
    "features": lambda: (*leaves((3, 5)), 2),
    "map_rows": lambda: (*leaves((3, 5), (3, 5)), None, True, False),
    # A whole group of rows, so that all of what is kept has been written.
    "map_network": lambda: (
        *leaves((64, 5, 2), (16, 5), 16, (5, 16), 5),
        *[None] * 4,
        1,
        [16],
        True,
        False,
    ),
    "map_head": lambda: (*leaves((3, 5), (3, 2)), order(3, 2), False, True),
    "serve_rows": lambda: (
        *leaves((3, 5)),
        torch.tensor([0, 2, 1]),
        *leaves(15, (5, 6), (), 5, 5, (5, 5), (1, 5)),
        1,
        0,
        1,
        1,
        0,
        1,
        False,
        -65504.0,
        True,
    ),
    "serve_scores": lambda: (
        *leaves((3, 2)),
        torch.zeros(1),
        *leaves((2, 2), 2, (2, 2)),
        1,
        False,
        -65504.0,
        False,
    ),
    "top": lambda: (torch.rand(3, 5), 2),
    "lookup": lambda: (*leaves((3, 5), (6, 2)), 1, 0, -2),
    "temper": lambda: (*leaves((3, 5), 1), 1, 0, 0),
    "integrate": lambda: (*leaves(4, 4, (4, 2), (3, 3), 3, (1, 3), 1), *[None] * 4, 8, [3], False),
    "diagonal": lambda: (
        *leaves((3, 5), (3, 1), 3, (1, 3), 1),
        *[None] * 4,
        *(1, -4, -1, 9, 2.0, -1.0, 0.25),
        [3],
        True,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(native, name):
    results = torch.library.opcheck(getattr(torch.ops.order_calib, name), CALLS[name]())
    assert set(results.values()) == {"SUCCESS"}
