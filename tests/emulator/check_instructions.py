"""Each instruction does what the PTX manual says. Run with --kernels build/emulator."""

import math
import struct

import pytest
import torch


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def f(*values):
    return ", ".join(f"0f{f32(value):08X}" for value in values)


NAN, ALL = 0x7FFFFFFF, 0xFFFFFFFF

SCALARS = [
    ("add.s32 %r0, 2147483647, 1", 2**31),
    ("mul.hi.u32 %r0, -1, 7", 6),
    ("mul.hi.s32 %r0, -1, 7", ALL),
    ("mad.wide.s16 %r0, -2, 30000, 60001", 1),
    ("mul.hi.u64 %d0, -1, 9; cvt.u32.u64 %r0, %d0", 8),
    ("mul.wide.s32 %d0, -1, 5; mov.b64 {_, %r0}, %d0", ALL),
    ("div.s32 %r0, -7, 2", ALL - 2),
    ("rem.s32 %r0, -7, 2", ALL),
    ("min.u32 %r0, -1, 3", 3),
    ("min.s32 %r0, -1, 3", ALL),
    ("abs.s32 %r0, -4", 4),
    ("shl.b32 %r0, 1, 32", 0),
    ("shr.s32 %r0, -8, 99", ALL),
    ("shr.u32 %r0, -8, 30", 3),
    ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
    ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
    ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
    ("bfe.s32 %r0, 0xABCD, 4, 8", 0xFFFFFFBC),
    ("bfi.b32 %r0, 0x1FF, 0xA000B, 4, 8", 0xA0FFB),
    ("prmt.b32 %r0, 0x44332211, 0x88776655, 0xF410", 0xFF552211),
    ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x68", 0x68),
    ("popc.b32 %r0, -1", 32),
    ("clz.b32 %r0, 5", 29),
    ("bfind.u32 %r0, 0", ALL),
    ("bfind.shiftamt.u32 %r0, 5", 29),
    ("brev.b32 %r0, 6", 0x60000000),
    ("mov.b16 %h0, -1; mov.b32 %r0, {%h0, 2}", 0x2FFFF),
    ("cvt.s32.s8 %r0, 0x180", 0xFFFFFF80),
    ("cvt.sat.u8.s32 %r0, 300", 255),
    (f"cvt.rzi.s32.f32 %r0, {f(-1.9)}", ALL),
    (f"cvt.rni.s32.f32 %r0, {f(2.5)}", 2),
    (f"cvt.rpi.u32.f32 %r0, {f(1e20)}", ALL),
    (f"cvt.rzi.s32.f32 %r0, {f(math.nan)}", 0),
    (f"cvt.rmi.f32.f32 %r0, {f(-0.5)}", f32(-1)),
    (f"cvt.sat.f32.f32 %r0, {f(7)}", f32(1)),
    ("cvt.rn.f32.s32 %r0, 16777217", f32(2**24)),
    (f"fma.rn.f32 %r0, {f(1 + 2**-20, 1 - 2**-20, -1)}", f32(-(2**-40))),
    (f"add.rm.f32 %r0, {f(1, -1e-20)}", f32(1) - 1),
    (f"mul.rz.f32 %r0, {f(3e38, 2)}", 0x7F7FFFFF),
    (f"fma.rm.f32 %r0, {f(-(2**-100), 2**-100, 1)}", f32(1) - 1),
    (f"fma.rn.ftz.f32 %r0, {f(1e-40, 1, 0)}", 0),
    ("mov.u32 %r0, 7; prefetch.global.L2 [%a+4096]", 7),
    (f"mul.ftz.f32 %r0, {f(-1e-20, 1e-20)}", f32(-0.0)),
    (f"sub.f32 %r0, {f(math.inf, math.inf)}", NAN),
    (f"min.f32 %r0, {f(math.nan, 2)}", f32(2)),
    (f"max.NaN.f32 %r0, {f(2, math.nan)}", NAN),
    (f"min.f32 %r0, {f(0.0, -0.0)}", f32(-0.0)),
    (f"copysign.f32 %r0, {f(-1, 3)}", f32(-3)),
    (f"ex2.approx.ftz.f32 %r0, {f(3)}", f32(8)),
    (f"lg2.approx.f32 %r0, {f(8)}", f32(3)),
    (f"rsqrt.approx.f32 %r0, {f(4)}", f32(0.5)),
    (f"tanh.approx.f32 %r0, {f(1)}", f32(math.tanh(1))),
    (f"div.full.f32 %r0, {f(1, 4)}", f32(0.25)),
    (f"setp.ne.f32 %p0, {f(math.nan, 1)}; selp.u32 %r0, 5, 6, %p0", 6),
    (f"setp.geu.f32 %p0, {f(math.nan, 1)}; selp.u32 %r0, 5, 6, %p0", 5),
    ("setp.lt.s16 %p0, 0xFFFF, 0; not.pred %p1, %p0; selp.u32 %r0, 5, 6, %p1", 6),
    ("{ .reg .b64 t; mov.b64 t, {1, 9}; mov.b64 {_, %r0}, t; }\nadd.u32 %r0, %r0, 0", 9),
    ("mov.u32 %r0, 4; { .reg .b32 %r0; mov.u32 %r0, 5; } add.u32 %r0, %r0, 0", 4),
    (
        ".local .align 4 .b8 depot[8]; mov.u64 %d0, depot; cvta.local.u64 %d1, %d0;"
        "st.u8 [%d1+5], 200; ld.local.s8 %r0, [%d0+5]",
        ALL - 55,
    ),
]


@pytest.mark.parametrize(("text", "expected"), SCALARS, ids=[text[:24] for text, _ in SCALARS])
def test_a_scalar_instruction(run, text, expected):
    assert run(f"{text}; st.global.u32 [%a], %r0;") == [expected] * 32


ODD = "and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 1;"
COLLECTIVES = [
    ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
    ("shfl.sync.idx.b32 %r0, %t, 9, 0x181F, -1", lambda t: t // 8 * 8 + 1),
    ("shfl.sync.up.b32 %r0, %t, 2, 0x1800, -1", lambda t: t - 2 * (t % 8 >= 2)),
    ("shfl.sync.down.b32 %r1|%p0, %t, 3, 31, -1; selp.u32 %r0, 1, 0, %p0", lambda t: t % 32 < 29),
    (f"{ODD} vote.sync.ballot.b32 %r0, !%p0, -1", lambda t: 0x55555555),
    (f"{ODD} vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1", lambda t: 0),
    (f"{ODD} vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1", lambda t: 1),
    (f"{ODD} match.any.sync.b32 %r0, %r1, -1", lambda t: 0x55555555 << t % 2),
    (f"{ODD} bar.red.popc.u32 %r0, 0, %p0", lambda t: 32),
    ("redux.sync.add.u32 %r0, %t, -1", lambda t: 496 + t // 32 * 1024),
    ("sub.s32 %r1, %t, 1; redux.sync.min.s32 %r0, %r1, -1", lambda t: 31 if t >= 32 else ALL),
    (
        ".shared .align 4 .b8 total[4]; st.volatile.shared.u32 [total], 0; bar.sync 0;"
        "atom.shared.add.u32 %r1, [total], %t; bar.sync 0; ld.shared.u32 %r0, [total]",
        lambda t: 2016,
    ),
    (
        ".shared .align 4 .b8 held[4]; st.volatile.shared.u32 [held], 40; bar.sync 0;"
        "atom.shared.cas.b32 %r1, [held], %t, 77; bar.sync 0; ld.shared.u32 %r0, [held]",
        lambda t: 77,
    ),
    (
        ".shared .align 4 .b8 held[4]; st.volatile.shared.u32 [held], 99; bar.sync 0;"
        "atom.shared.cas.b32 %r1, [held], %t, 77; bar.sync 0; ld.shared.u32 %r0, [held]",
        lambda t: 99,
    ),
    # Lanes leave a loop one by one, and meet again after it.
    (
        "mov.u32 %r1, 0;\n$loop:\nadd.u32 %r1, %r1, 2; setp.le.u32 %p0, %r1, %t; @%p0 bra $loop;"
        "shfl.sync.bfly.b32 %r0, %r1, 2, 31, -1",
        lambda t: (t ^ 2) // 2 * 2 + 2,
    ),
]


@pytest.mark.parametrize(("text", "expected"), COLLECTIVES, ids=range(len(COLLECTIVES)))
def test_lanes_meet(run, text, expected):
    assert run(f"{text}; st.global.u32 [%a], %r0;", threads=64) == list(map(expected, range(64)))


def test_a_matrix_product_reads_eleven_bits_of_each_factor(emulator):
    a, b, c = (torch.randint(-99, 99, shape).float() for shape in [(16, 8), (8, 8), (16, 8)])
    g, t = torch.arange(32) // 4, torch.arange(32) % 4
    sums = [(g, 2 * t), (g, 2 * t + 1), (g + 8, 2 * t), (g + 8, 2 * t + 1)]
    factors = [a[g, t], a[g + 8, t], a[g, t + 4], a[g + 8, t + 4], b[t, g], b[t + 4, g]]
    lanes = torch.stack([*(each * (1 + 2**-12) for each in factors), *(c[at] for at in sums)], 1)
    loads = "".join(f"ld.f32 %r{i}, [%a+{4 * i}];" for i in range(10))
    stores = "".join(f"st.f32 [%a+{4 * i}], %r{6 + i};" for i in range(4))
    ptx = f""".entry test(
        .param .u64 data
        ) {{ .reg .b32 %r<10>; .reg .b64 %a;
        ld.param.u64 %a, [data]; mad.wide.u32 %a, %tid.x, 40, %a; {loads}
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 \
            {{%r6, %r7, %r8, %r9}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};
        {stores}
        }}"""
    emulator.run(ptx, lanes)
    assert torch.equal(lanes[:, :4], torch.stack([(a @ b + c)[at] for at in sums], 1))


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_types_round_as_in_torch(emulator, name, dtype):
    every = torch.arange(2**16).short().view(dtype).float()
    x = torch.cat([every, (every + every.roll(1)) / 2, every * 1.001, torch.tensor([65520.0] * 32)])
    expected = x.to(dtype).float()
    ptx = f""".entry test(
        .param .u64 data
        ) {{ .reg .b32 %r<2>; .reg .b64 %a; .reg .b16 %h;
        ld.param.u64 %a, [data]; mad.lo.u32 %r0, %ctaid.x, 32, %tid.x; mad.wide.u32 %a, %r0, 4, %a;
        ld.f32 %r1, [%a]; cvt.rn.{name}.f32 %h, %r1; cvt.f32.{name} %r1, %h; st.f32 [%a], %r1;
        }}"""
    emulator.run(ptx, x, blocks=len(x) // 32)
    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)
