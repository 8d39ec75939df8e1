"""Conversions to and from the types that only the tensor cores compute with. Of a pair, `a` is the upper half."""

from .entry import I

FP8 = "(?P<F>e4m3|e5m2)x2"
HALVES = "(?P<H>b?f16)x2"
UE8M0 = "cvt.r(?P<rounding>[zp])(?P<finite>.satfinite)?.ue8m0x2"
POWER = """to_ue8m0({}, '$rounding' == 'p', "$finite"[0])"""

NARROW_FLOATS = [
    I("cvt.rna.tf32.<f32>", "=d:b32, a", "d = to_tf32(a, 1)"),
    I("cvt.rn.tf32.<f32>", "=d:b32, a", "d = to_tf32(a, 0)"),
    I(f"cvt.rn.satfinite.{FP8}.<f32>", "=d:b16, a, b", "d = to_finite_$F(a) << 8 | to_finite_$F(b)"),
    I(
        f"cvt.rn.satfinite.{FP8}.{HALVES}",
        "=d:b16, a",
        "d = to_finite_$F(from_$H(a >> 16)) << 8 | to_finite_$F(from_$H(a))",
    ),
    I(f"cvt.rn.{HALVES}.{FP8}", "=d, a:b16", "d = to_$H(from_$F(a >> 8)) << 16 | to_$H(from_$F(a))"),
    I("cvt.rn.satfinite.e2m1x2.<f32>", "=d:b8, a, b", "d = to_finite_e2m1(a) << 4 | to_finite_e2m1(b)"),
    I(f"cvt.rn.{HALVES}.e2m1x2", "=d, a:b8", "d = to_$H(from_e2m1(a >> 4)) << 16 | to_$H(from_e2m1(a))"),
    I(f"{UE8M0}.<f32>", "=d:b16, a, b", f"d = {POWER.format('a')} << 8 | {POWER.format('b')}"),
    I("cvt.rn.bf16x2.ue8m0x2", "=d, a:b16", "d = to_bf16(from_ue8m0(a >> 8)) << 16 | to_bf16(from_ue8m0(a))"),
]
