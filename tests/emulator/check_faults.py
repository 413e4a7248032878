"""The emulator reports each kind of fault, and counts. Run with --kernels build/emulator."""

import pytest
import torch

import order_calib as oc
from order_calib.runtime import backends

OWN_WORD = "mad.lo.u32 %r0, %t, 4, %s;"
WRITE = f"{OWN_WORD} st.shared.u32 [%r0], %t;"
BLOCK, WARP = "bar.sync 0;", "bar.warp.sync -1;"


def neighbour(distance, access="ld.shared.u32 %r2, [%r1];"):
    return f"xor.b32 %r1, %t, {distance}; mad.lo.u32 %r1, %r1, 4, %s; {access}"


def only_below(thread, body):
    return f"setp.ge.u32 %p0, %t, {thread}; @%p0 bra $after; {body}\n$after:\n"


OVERWRITE = "st.shared.u32 [%r1], 0;"
ALL_READ = f"{WRITE} {BLOCK} ld.shared.u32 %r2, [%s];"
FIRST_WRITES = only_below(1, "st.shared.u32 [%s], 0;")

PRODUCT = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
PRODUCT_OPERANDS = ["{%r0, %r1, %r2, %r3}", "{%t, %t, %t, %t}", "{%t, %t}", "{%t, %t, %t, %t}"]

FAULTS = [
    (f"{WRITE} {neighbour(1)}", "reads what another wrote"),
    (f"{WRITE} {BLOCK} {WRITE} {WARP} {neighbour(32)}", "a race"),
    (f"{WRITE} {BLOCK} {neighbour(32)} {WRITE}", "a race"),
    (f"{WRITE} {neighbour(1, OVERWRITE)}", "writes what another wrote"),
    (f"{ALL_READ} {WARP} {FIRST_WRITES}", "a race"),
    (f"{WRITE} {BLOCK} {neighbour(1)} {WRITE}", "writes what another read"),
    ("st.shared.u32 [%s], %t;", "a race"),
    (neighbour(0), "unwritten"),
    (f"{OWN_WORD} st.shared.u16 [%r0], 0; {neighbour(0)}", "unwritten"),
    (f"{OWN_WORD} st.shared.u32 [%r0+4], 0;", "outside shared memory"),
    (f"{OWN_WORD} st.shared.u32 [%r0+-4], 0;", "outside shared memory"),
    ("st.global.u8 [%a+8], 0;", "outside every tensor"),
    ("ld.global.u8 %r0, [%a+-1];", "outside every tensor"),
    ("ld.global.v2.u64 {%d0, %d1}, [%a];", "misaligned"),
    (only_below(32, BLOCK), "only some warps"),
    (only_below(16, BLOCK), "only some lanes"),
    (only_below(1, "shfl.sync.idx.b32 %r0, %t, 1, 31, -1;"), "went another way"),
    (only_below(1, "shfl.sync.idx.b32 %r0, %t, 1, 31, 1;"), "takes no part"),
    (only_below(1, f"{PRODUCT} {', '.join(PRODUCT_OPERANDS)};"), "needs the whole warp"),
    ("wgmma.fence.sync.aligned;", "unsupported PTX: wgmma"),
    ("add.cc.u32 %r0, %t, %t;", "unsupported PTX: add.cc"),
]


@pytest.mark.parametrize(("body", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_reported(run, body, message):
    with pytest.raises(RuntimeError, match=message):
        run(body, threads=64, shared_bytes=256)


@pytest.mark.parametrize(
    "body",
    [
        f"{WRITE} {neighbour(0)} {WRITE}",
        f"{WRITE} {WARP} {neighbour(1)} {WARP} {WRITE}",
        f"{WRITE} {BLOCK} {neighbour(32)} {BLOCK} {WRITE}",
        f"{ALL_READ} {BLOCK} {FIRST_WRITES}",
        "add.u32 %r0, %s, %t; st.shared.u8 [%r0], 0;",
        "st.volatile.shared.u32 [%s], %t;",
    ],
    ids=range(6),
)
def test_what_is_no_race_passes(run, body):
    assert run(f"{body} st.global.u64 [%a], 1;", threads=64, shared_bytes=256) == [1] * 64


def test_a_block_does_not_inherit_shared_memory(run):
    body = f"mov.u32 %r3, %ctaid.x; setp.eq.u32 %p0, %r3, 9; {OWN_WORD}"
    with pytest.raises(RuntimeError, match="unwritten"):
        run(f"{body} @!%p0 st.shared.u32 [%r0], 0; {neighbour(0)}", blocks=99, shared_bytes=128)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"threads": 1056}, "1 to 1024 threads"),
        ({"blocks": 0}, "a grid holds"),
        ({"shared_bytes": 49153}, "48 KiB"),
    ],
)
def test_the_hardwares_limits_hold(run, shape, message):
    with pytest.raises(RuntimeError, match=message):
        run("", **shape)


@pytest.mark.parametrize(
    ("number", "shape"), [("%ctaid.x", {"blocks": 4}), ("%t", {"threads": 128})]
)
def test_the_order_of_blocks_and_warps_varies(run, number, shape):
    body = f"ld.param.u64 %d0, [data]; mov.u32 %r0, {number}; st.global.u32 [%d0], %r0;"
    assert len({run(body, **shape)[0] for _ in range(99)}) == 4


@pytest.mark.parametrize(
    ("access", "counts"),
    [
        (WRITE, [1, 0, 0, 0]),
        ("mad.lo.u32 %r0, %t, 16, %s; st.shared.u32 [%r0], 0;", [4, 3, 0, 0]),
        ("mad.lo.u32 %r0, %t, 16, %s; st.shared.v4.u32 [%r0], {0, 0, 0, 0};", [4, 0, 0, 0]),
        ("st.volatile.shared.u32 [%s], 0;", [1, 0, 0, 0]),
        ("st.global.u32 [%a], 0;", [0, 0, 8, 2]),
    ],
)
def test_wavefronts_conflicts_sectors_and_cache_lines(emulator, run, access, counts):
    with emulator.counting() as launches:
        run(access, blocks=3, shared_bytes=512)
    (store,) = (line for line in launches[0]["lines"] if line[1] == "st")
    assert store[2:] == [3, *(3 * count for count in counts)]


def test_a_share_of_a_grid_runs_its_first_blocks(emulator, run):
    body = "mov.u32 %r0, %ctaid.x; atom.global.max.u32 %r1, [%a], %r0;"
    with emulator.counting(share=0.25) as launches:
        assert run(body, blocks=18) == [4] * 32
    assert (launches[0]["blocks"], launches[0]["blocks_run"]) == (18, 5)


def test_a_launch_leaves_the_current_device_alone(emulator):
    before = emulator.library.emulator_device_changes()
    with backends.use(emulator.backend):
        oc.sort(torch.randn(3))
    assert not emulator.module.cuda_problem(0)
    assert emulator.library.emulator_device_changes() == before
    for device in (1, 1, 0):
        emulator.module.cuda_problem(device)
    assert emulator.library.emulator_device_changes() == before + 2
