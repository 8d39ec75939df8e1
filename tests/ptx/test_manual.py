"""Single instructions, against the definitions in NVIDIA's PTX manual, worked out with Python's exact numbers."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from pytest_moeperf.emulation.ptx.cards import H100
from pytest_moeperf.emulation.ptx.cuda_cpp.nvcc import Compiler

COUNT = 2048
EDGES = [0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 63, 64, 255, 256, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def results(launch, statement, widths, columns):
    """Thread i runs the statement on the values in row i. `widths` has the bits of d, a, b, c and e."""
    names = list(zip("dabce", widths, strict=False))
    ptx = f""".version 8.0
    .target sm_90
    .address_size 64
    .visible .entry one(.param .u64 rows) {{
        .reg .b32 %n<3>; .reg .b64 %row; .reg .pred p; {"".join(f".reg .b{bits} {name};" for name, bits in names)}
        mov.u32 %n0, %tid.x; mov.u32 %n1, %ctaid.x; mad.lo.u32 %n2, %n1, 32, %n0;
        ld.param.u64 %row, [rows]; cvta.to.global.u64 %row, %row; mad.wide.u32 %row, %n2, 40, %row;
        {"".join(f"ld.global.b{bits} {name}, [%row+{8 * n}];" for n, (name, bits) in enumerate(names))}
        {statement};
        st.global.b{widths[0]} [%row], d;
        ret;
    }}"""
    assert Compiler(H100).registers(ptx, "one"), "NVIDIA's assembler must take it too"
    rows = np.zeros((len(columns[0]), 5), np.uint64)
    rows[:, 1 : 1 + len(columns)] = np.array(columns, np.uint64).T
    launch(ptx, "one", len(rows) // 32, 32, rows=torch.from_numpy(rows))
    return rows[:, 0].tolist()


def drawn(widths):
    rng = random.Random(0)
    pick = lambda bits: rng.choice([rng.choice(EDGES), rng.getrandbits(bits), rng.getrandbits(6)]) % 2**bits  # noqa: E731
    return [[pick(bits) for _ in range(COUNT)] for bits in widths]


def signed(value, bits=32):
    return value - (value >> bits - 1 << bits)


def from_bits(bit_at, count=32):
    return sum(bit_at(place) << place for place in range(count))


def bfe(a, start, count, bits, is_signed):
    """An H100 takes all the bits of the start and the count of a 64-bit field, although the manual takes 8."""
    start, count = (start, count) if bits == 64 else (start & 255, count & 255)
    sign = a >> min(start + count - 1, bits - 1) & 1 if is_signed and count else 0
    return from_bits(lambda n: a >> start + n & 1 if n < count and start + n < bits else sign, bits)


def bfi(a, b, start, count, bits=32):
    start, count = (start, count) if bits == 64 else (start & 255, count & 255)
    return from_bits(lambda n: (a >> n - start if start <= n < start + count else b >> n) & 1, bits)


def prmt(a, b, choices):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [choices >> 4 * n & 15 for n in range(4)]
    return int.from_bytes(bytes(255 * (source[n - 8] > 127) if n > 7 else source[n] for n in picks), "little")


WHOLE = {
    "bfe.u32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: bfe(a, b, c, 32, False)),
    "bfe.s32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: bfe(a, b, c, 32, True)),
    "bfe.s64 d, a, b, c": ((64, 64, 32, 32), lambda a, b, c: bfe(a, b, c, 64, True)),
    "bfe.u64 d, a, b, c": ((64, 64, 32, 32), lambda a, b, c: bfe(a, b, c, 64, False)),
    "bfi.b32 d, a, b, c, e": ((32, 32, 32, 32, 32), bfi),
    "bfi.b64 d, a, b, c, e": ((64, 64, 64, 32, 32), lambda a, b, c, e: bfi(a, b, c, e, 64)),
    "prmt.b32 d, a, b, c": ((32, 32, 32, 32), prmt),
    "lop3.b32 d, a, b, c, 0xea": ((32, 32, 32, 32), lambda a, b, c: a & b | c),
    "lop3.b32 d, a, b, c, 0x1a": ((32, 32, 32, 32), lambda a, b, c: (a & b | c) ^ a),
    "shl.b16 d, a, b": ((16, 16, 32), lambda a, b: a << min(b, 16)),
    "shl.b64 d, a, b": ((64, 64, 32), lambda a, b: a << min(b, 64)),
    "shr.u32 d, a, b": ((32, 32, 32), lambda a, b: a >> b),
    "shr.s16 d, a, b": ((16, 16, 32), lambda a, b: signed(a, 16) >> b),
    "shr.s64 d, a, b": ((64, 64, 32), lambda a, b: signed(a, 64) >> b),
    "shf.l.wrap.b32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: b << c % 32 | a >> 32 - c % 32),
    "shf.r.wrap.b32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: b << 32 - c % 32 | a >> c % 32),
    "shf.l.clamp.b32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: b << min(c, 32) | a >> 32 - min(c, 32)),
    "shf.r.clamp.b32 d, a, b, c": ((32, 32, 32, 32), lambda a, b, c: b << 32 - min(c, 32) | a >> min(c, 32)),
    "mul.hi.s32 d, a, b": ((32, 32, 32), lambda a, b: signed(a) * signed(b) >> 32),
    "mul.hi.u64 d, a, b": ((64, 64, 64), lambda a, b: a * b >> 64),
    "mul.wide.u16 d, a, b": ((32, 16, 16), lambda a, b: a * b),
    "mad.wide.s32 d, a, b, c": ((64, 32, 32, 64), lambda a, b, c: signed(a) * signed(b) + c),
    "clz.b32 d, a": ((32, 32), lambda a: 32 - a.bit_length()),
    "popc.b64 d, a": ((32, 64), int.bit_count),
    "brev.b32 d, a": ((32, 32), lambda a: int(f"{a:032b}"[::-1], 2)),
    "bfind.u32 d, a": ((32, 32), lambda a: a.bit_length() - 1),
    "bfind.shiftamt.u32 d, a": ((32, 32), lambda a: 32 - a.bit_length() if a else -1),
    "cvt.s64.s8 d, a": ((64, 32), lambda a: signed(a & 255, 8)),
    "cvt.u64.s32 d, a": ((64, 32), signed),
    "cvt.s8.s32 d, a": ((32, 32), lambda a: signed(a & 255, 8)),
    "mov.b64 d, {a, b}": ((64, 32, 32), lambda a, b: b << 32 | a),
    "mov.b32 {_, d}, a": ((16, 32), lambda a: a >> 16),
    "setp.lt.s16 p, a, b; setp.hi.xor.u16 p, a, b, p; selp.b32 d, 5, 9, p": (
        (32, 16, 16),
        lambda a, b: 5 if (signed(a, 16) < signed(b, 16)) != (a > b) else 9,
    ),
    "add.s16x2 d, a, b": ((32, 32, 32), lambda a, b: (a >> 16) + (b >> 16) << 16 | (a + b) % 2**16),
    "bmsk.clamp.b32 d, a, b": ((32, 32, 32), lambda a, b: from_bits(lambda n: a <= n < a + b)),
    "set.eq.u32.bf16x2 d, a, a": ((32, 32), lambda a: from_bits(lambda n: a >> (n & 16) & 0x7FFF <= 0x7F80)),
    "bfind.s64 d, a": ((32, 64), lambda a: max(signed(a, 64), ~signed(a, 64)).bit_length() - 1),
    "cvt.sat.s8.s32 d, a": ((32, 32), lambda a: min(max(signed(a), -128), 127)),
    "dp4a.u32.s32 d, a, b, c": (
        (32, 32, 32, 32),
        lambda a, b, c: c + sum((a >> n & 255) * signed(b >> n & 255, 8) for n in range(0, 32, 8)),
    ),
    "sub.cc.u32 d, a, b; subc.u32 d, c, e": ((32,) * 5, lambda a, b, c, e: ((c << 32 | a) - (e << 32 | b)) >> 32),
    "mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, e": ((32,) * 5, lambda a, b, c, e: a * b + (e << 32 | c) >> 32),
    "ld.global.b32 d, [%row+24-8]": ((32, 32, 32), lambda a, b: b),
    "ld.global.b32 d, [%row + 2*(3+1)]; add.u32 d, d, 0b111 - 2": ((32, 32), lambda a: a + 5),
    "rem.u32 a, a, 3; t: .branchtargets l0, l1, l2; mov.b32 d, b; brx.idx a, t;"
    "l2: not.b32 d, d; l0: shl.b32 d, d, 1; l1: not.b32 d, d": (
        (32, 32, 32),
        lambda a, b: ~[b << 1, b, ~b << 1][a % 3],
    ),
    "setp.gt.u32 p, a, b; mov.b32 d, a; @!p mov.b32 d, b": ((32, 32, 32), max),
}


@pytest.mark.parametrize("statement", WHOLE)
def test_whole_numbers_and_bits(launch, statement):
    widths, meaning = WHOLE[statement]
    columns = drawn(widths[1:])
    assert results(launch, statement, widths, columns) == [each % 2 ** widths[0] for each in map(meaning, *columns)]


DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def values_of(bits, dtype):
    return torch.from_numpy(np.array(bits, np.uint64).astype(f"u{dtype.itemsize}")).view(dtype).double().tolist()


def rounded(exact, dtype, how=round):
    """Python rounds a fraction's ties to even, as a GPU does."""
    info = torch.finfo(dtype)
    step = Fraction(info.eps) * Fraction(2) ** (math.frexp(max(abs(exact), info.tiny))[1] - 1)
    value = how(exact / step) * step
    return float(value) if abs(value) <= info.max else math.copysign(math.inf, value)


@pytest.mark.parametrize(
    ("opcode", "how"),
    [
        ("fma.rn.f16", round),
        ("fma.rn.bf16", round),
        ("fma.rm.f32", math.floor),
        ("fma.rp.f32", math.ceil),
        ("fma.rz.f32", math.trunc),
    ],
)
def test_a_fused_product_is_rounded_once(launch, opcode, how):
    dtype, generator = DTYPES[opcode.split(".")[2]], torch.Generator().manual_seed(0)
    bits, values = 8 * dtype.itemsize, torch.randn(3, 4 * COUNT, generator=generator)
    # A tiny addend decides a product that lies halfway between two results, and a second rounding would lose it.
    values[2, ::2] *= 1e-30 if dtype != torch.float16 else 1e-7
    columns = values.to(dtype).view(getattr(torch, f"uint{bits}")).tolist()
    rows = zip(*(map(Fraction, values_of(column, dtype)) for column in columns), strict=True)
    got = results(launch, f"{opcode} d, a, b, c", [bits] * 4, columns)
    assert values_of(got, dtype) == [rounded(a * b + c, dtype, how) for a, b, c in rows]


FLOATS = [0.0, -0.0, 1.0, -2.5, 3.5, 2.0**-130, -(2.0**-130), 3e9, -3e9, 5e9, 2.0**127, math.inf, -math.inf, math.nan]


def flushed(value):
    return math.copysign(0, value) if abs(value) < 2.0**-126 else value


def by_size(choose):
    return lambda a, b: choose(
        [each for each in (a, b) if not math.isnan(each)] or [a], key=lambda each: (each, math.copysign(1, each))
    )


def clamped(a, how, least):
    return 0 if math.isnan(a) else how(min(max(a, least), least + 2**32 - 1))


SPECIAL = {
    "min.f32 d, a, b": by_size(min),
    "max.f32 d, a, b": by_size(max),
    "max.NaN.f32 d, a, b": lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else by_size(max)(a, b),
    "min.ftz.f32 d, a, b": lambda a, b: by_size(min)(flushed(a), flushed(b)),
    "mul.ftz.f32 d, a, 0f3F800000": lambda a, b: flushed(a),
    "min.xorsign.abs.f32 d, a, b": lambda a, b: math.copysign(
        by_size(min)(abs(a), abs(b)), math.copysign(1, a) * math.copysign(1, b)
    ),
    "add.f32 d, 1.5, 0dC004000000000000": lambda a, b: -1.0,
    "cvt.sat.f32.f32 d, a": lambda a, b: min(a, 1.0) if a > 0 else 0.0,
    "copysign.f32 d, a, b": lambda a, b: math.copysign(b, a),
    "cvt.rzi.s32.f32 d, a": lambda a, b: clamped(a, math.trunc, -(2**31)),
    "cvt.rni.u32.f32 d, a": lambda a, b: clamped(a, round, 0),
    "setp.ne.f32 p, a, b; selp.b32 d, 1, 0, p": lambda a, b: int(a < b or a > b),
    "setp.neu.f32 p, a, b; selp.b32 d, 1, 0, p": lambda a, b: int(a != b),
    "setp.geu.f32 p, a, b; selp.b32 d, 1, 0, p": lambda a, b: int(not a < b),
}


@pytest.mark.parametrize("statement", SPECIAL)
def test_zeros_subnormals_infinities_and_nans(launch, statement):
    pairs = np.resize(np.array([(a, b) for a in FLOATS for b in FLOATS], np.float32), (224, 2))
    got = results(launch, statement, [32] * 3, pairs.view(np.uint32).T.tolist())
    wanted = [SPECIAL[statement](a, b) for a, b in pairs.tolist()]
    if isinstance(wanted[0], int):
        assert got == [each % 2**32 for each in wanted]
    else:
        assert list(map(repr, values_of(got, torch.float32))) == list(map(repr, wanted))


def test_ftz_flushes_halves_before_and_after(launch):
    halves = np.array([2.0**-15, -(2.0**-24), 2.0**-14, 0.5, -0.75, 4096, 2.0**-13, 0], np.float16)
    a, b = (np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(halves, halves))

    def flushed_halves(values):
        return np.where(abs(values) < 2.0**-14, np.copysign(np.float16(0), values), values)

    got = results(launch, "mul.ftz.f16 d, a, b", [16] * 3, [a.view(np.uint16), b.view(np.uint16)])
    with np.errstate(over="ignore"):
        assert got == flushed_halves(flushed_halves(a) * flushed_halves(b)).view(np.uint16).tolist()


def test_a_whole_number_is_rounded_once_to_bf16(launch):
    # Each is next to a tie, by less than a double can tell.
    numbers = [sign * ((257 + 2 * n << 53) + step) for n in range(8) for step in (-1, 1) for sign in (-1, 1)]
    got = results(launch, "cvt.rn.bf16.s64 d, a", [16, 64], [[number % 2**64 for number in numbers]])
    assert values_of(got, torch.bfloat16) == [rounded(Fraction(number), torch.bfloat16) for number in numbers]


def test_a_float_is_clamped_to_64_bits_and_a_nan_is_the_least(launch):
    floats = np.resize(np.array([*FLOATS, 2.0**63, -(2.0**63), 2.0**62], np.float32), 32)
    got = results(launch, "cvt.rzi.s64.f32 d, a", [64, 32], [floats.view(np.uint32)])
    wanted = [-(2**63) if math.isnan(a) else int(min(max(a, -(2**63)), 2**63 - 1)) for a in floats.tolist()]
    assert [signed(value, 64) for value in got] == wanted


@pytest.mark.parametrize(
    ("statement", "function"),
    [
        ("ex2.approx.ftz.f32 d, a", np.exp2),
        ("lg2.approx.f32 d, a", np.log2),
        ("rcp.approx.f32 d, a", np.reciprocal),
        ("rsqrt.approx.f32 d, a", lambda a: a**-0.5),
        ("tanh.approx.f32 d, a", np.tanh),
        ("div.approx.f32 d, 0f40400000, a", lambda a: 3 / a),
    ],
)
def test_approximations(launch, statement, function):
    a = np.linspace(2, 20, 64, dtype=np.float32)
    got = values_of(results(launch, statement, [32, 32], [a.view(np.uint32).tolist()]), torch.float32)
    # The manual allows tanh 11 bits, and the others about 22.
    assert got == pytest.approx(function(a.astype(float)), rel=2**-11 if "tanh" in statement else 2**-21)


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffles(launch, mode, width):
    def source(lane, step):
        first = lane - lane % width
        wanted = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": first + step % width}[mode]
        return wanted if (wanted >= first if mode == "up" else wanted < first + width) else None

    control, places = (32 - width) << 8 | (0 if mode == "up" else 31), [(n % 32, n // 32) for n in range(1024)]
    statement = f"shfl.sync.{mode}.b32 d|p, a, b, {control}, -1; @!p add.u32 d, d, 100"
    got = results(launch, statement, [32] * 3, list(zip(*places, strict=True)))
    assert got == [lane + 100 if source(lane, step) is None else source(lane, step) for lane, step in places]


@pytest.mark.parametrize(
    ("statement", "meaning"),
    [
        ("setp.ne.u32 p, a, 0; vote.sync.ballot.b32 d, p, -1", lambda warp, a: from_bits(lambda n: warp[n] != 0)),
        ("setp.ne.u32 p, a, 0; vote.sync.all.pred p, p, -1; selp.b32 d, 1, 0, p", lambda warp, a: all(warp)),
        ("setp.eq.u32 p, a, 0; vote.sync.any.pred p, p, -1; selp.b32 d, 1, 0, p", lambda warp, a: 0 in warp),
        ("match.any.sync.b32 d, a, -1", lambda warp, a: from_bits(lambda n: warp[n] == a)),
        ("setp.eq.u32 p, a, 0; bar.red.popc.u32 d, 0, !p", lambda warp, a: 32 - warp.count(0)),
        ("redux.sync.add.u32 d, a, -1", lambda warp, a: sum(warp)),
        ("redux.sync.min.s32 d, a, -1", lambda warp, a: min(map(signed, warp))),
    ],
)
def test_what_a_warp_finds_together(launch, statement, meaning):
    (column,) = drawn([32])
    wanted = [meaning(column[n - n % 32 :][:32], a) % 2**32 for n, a in enumerate(column)]
    assert results(launch, statement, [32, 32], [column]) == wanted
