import pytest
import torch

from tests.emulator import harness

# %t is the thread, and %a the address of its 8 bytes in the tensor. %s is shared memory's start.
TEMPLATE = """
.extern .shared .align 16 .b8 shared_memory[];
.entry test(
.param .u64 data
)
{{
.reg .pred %p<4>;
.reg .b16 %h<4>;
.reg .b32 %r<8>;
.reg .b64 %d<4>;
.reg .b32 %t, %s;
.reg .b64 %a;
mov.u32 %t, %tid.x; mov.u32 %s, shared_memory;
ld.param.u64 %a, [data]; mad.wide.u32 %a, %t, 8, %a;
{body}
ret;
}}
"""


@pytest.fixture(scope="session")
def emulator(pytestconfig):
    return harness.Emulator(harness.load_module(pytestconfig.getoption("--kernels")))


@pytest.fixture
def run(emulator):
    """Runs some lines of PTX, and returns each thread's 8 bytes."""

    def call(body, *, threads=32, **shape):
        data = torch.zeros(threads, dtype=torch.int64)
        emulator.run(TEMPLATE.format(body=body), data, threads=threads, **shape)
        return data.tolist()

    return call
