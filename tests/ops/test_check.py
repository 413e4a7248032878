"""`order-calib check` runs every kernel, and notices a wrong one."""

import types

import pytest
import torch

from order_calib.cli.check import check_backends
from order_calib.runtime import backends

# The passes of RowKernel in csrc/core/args.h.
ROW_KERNELS = {
    "sort",
    "sort_backward",
    "cumsum_unsort",
    "cumsum_unsort_backward",
    "order_preserving",
    "order_preserving_presorted",
    "order_preserving_backward",
}


def wrapped(backend, after):
    """The backend, with a call of `after(name, fields)` behind each kernel that has run."""

    def wrap(name, kernel):
        def run(fields, *place):
            needed = kernel(fields, *place)
            if not needed:
                after(name, fields)
            return needed

        return kernel if name.startswith("ask_") else run

    kernels = {name: wrap(name, kernel) for name, kernel in vars(backend.kernels).items()}
    return backends.Backend(backend.name, types.SimpleNamespace(**kernels), backend.device_type)


def test_every_kernel_runs_and_passes(native):
    ran = set()
    watched = wrapped(native, lambda name, fields: ran.add(fields.get("kernel", name)))
    assert check_backends([watched])[native.name]["failures"] == []
    entries = {name for name in vars(native.kernels) if not name.startswith("ask_")}
    assert ran == entries - {"rows"} | ROW_KERNELS


@pytest.mark.parametrize("kernel", ["temper", "serve_rows_backward"])
def test_a_wrong_kernel_is_named(kernel):
    def spoil(name, fields):
        if name == kernel:
            fields["out"].view(-1)[0] = torch.nan

    fastest = backends.available()[0]
    (found,) = check_backends([wrapped(fastest, spoil)]).values()
    assert found["failures"] == [kernel.removesuffix("_backward")]
