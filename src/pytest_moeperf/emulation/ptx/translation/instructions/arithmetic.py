"""Instructions that stay within a lane's registers."""

from .entry import COMPARISON, FTZ, NAN, SPACE, I

WHOLE = "[su](?:8|16|32|64)"
DIRECTED = "(?P<mode>r[zmp])"
EXTREME = f"(?P<op>min|max){FTZ}{NAN}"
# The group `carry` is empty if the instruction takes none, and `cc` if it gives none.
CARRY = "(?P<carry>c?)"
CC = "(?P<cc>(?:.cc)?)"
WITH_CARRY = """u128 exact = (u128)($U)({}) {sign} ($U){} {sign} (*"$carry" ? warp->carry[lane] : 0);
    d = exact;
    if (*"$cc") warp->carry[lane] = exact >> $N & 1"""

INTEGERS = [
    I("(?P<op>add|sub|min|max).<int>", "=d, a, b", "d = op_$op(a, b)"),
    I("(?P<op>add|min|max).(?P<T>[su]16x2)", "=d, a, b", "d = op_$op(a, b)"),
    I("mul.lo.<int>", "=d, a, b", "d = a * b"),
    I("mul.hi.<int>", "=d, a, b", "d = ($W)a * b >> $N"),
    I("mul.wide.<int>", "=d:$W, a, b", "d = ($W)a * b"),
    I("mad.lo.<int>", "=d, a, b, c", "d = a * b + c"),
    I("mad.hi.<int>", "=d, a, b, c", "d = (($W)a * b >> $N) + c"),
    I("mad.wide.<int>", "=d:$W, a, b, c:$W", "d = ($W)a * b + c"),
    I(f"add{CARRY}{CC}.<int>", "=d, a, b", WITH_CARRY.format("a", "b", sign="+")),
    I(f"sub{CARRY}{CC}.<int>", "=d, a, b", WITH_CARRY.format("a", "b", sign="-")),
    I(f"mad{CARRY}.lo{CC}.<int>", "=d, a, b, c", WITH_CARRY.format("a * b", "c", sign="+")),
    I(f"mad{CARRY}.hi{CC}.<int>", "=d, a, b, c", WITH_CARRY.format("($W)a * b >> $N", "c", sign="+")),
    I(
        "dp4a.(?P<A>[su])32.(?P<B>[su])32",
        "=d, a, b, c",
        "d = c; FOR(i, 4) d += (${A}8)(a >> 8 * i) * (${B}8)(b >> 8 * i)",
    ),
    # The manual leaves division by zero to the machine. It must not trap, since its result is often dropped.
    I("div.<int>", "=d, a, b", "d = b == 0 ? -1 : b < 0 && b == -1 ? -a : a / b"),
    I("rem.<int>", "=d, a, b", "d = b == 0 ? -1 : b < 0 && b == -1 ? 0 : a % b"),
    I("neg.<int>", "=d, a", "d = -a"),
    I("abs.<int>", "=d, a", "d = a < 0 ? -a : a"),
]

BITS = [
    I("(?P<op>and|or|xor).<bits pred>", "=d, a, b", "d = op_$op(a, b)"),
    I("not.<bits pred>", "=d, a", "d = ~a"),
    I("shl.<bits>", "=d, a, n:u32", "d = n < $N ? a << n : 0"),
    I("shr.<bits int>", "=d, a, n:u32", "d = n < $N ? a >> n : -(a < 0)"),
    I("shf.l.wrap.b32", "=d, a, b, n", "d = ((u64)b << 32 | a) << n % 32 >> 32"),
    I("shf.r.wrap.b32", "=d, a, b, n", "d = ((u64)b << 32 | a) >> n % 32"),
    I("shf.l.clamp.b32", "=d, a, b, n", "d = ((u64)b << 32 | a) << op_min(n, 32) >> 32"),
    I("shf.r.clamp.b32", "=d, a, b, n", "d = ((u64)b << 32 | a) >> op_min(n, 32)"),
    I("bmsk.clamp.b32", "=d, start, count", "d = start < 32 ? low_bits(count) << start : 0"),
    I("popc.<bits>", "=d:u32, a", "d = __builtin_popcountll(a)"),
    I("clz.<bits>", "=d:u32, a", "d = a ? __builtin_clzll(a) - (64 - $N) : $N"),
    I("brev.<bits>", "=d, a", "d = 0; for (int bit = 0; bit < $N; bit++) d = d << 1 | (a >> bit & 1)"),
    I("bfind.<int>", "=d:u32, a", "a = a < 0 ? ~a : a; d = a ? 63 - __builtin_clzll(a) : -1"),
    I("bfind.shiftamt.<int>", "=d:u32, a", "a = a < 0 ? ~a : a; d = a ? __builtin_clzll(a) - (64 - $N) : -1"),
    # The manual takes the low 8 bits of a start and a count. An H100 does so only for fields of 32 bits.
    I(
        "bfe.<int>",
        "=d, a, start:u32, count:u32",
        """if ($N < 64) start &= 255, count &= 255;
        $U field = start < $N ? a >> start : -(a < 0), mask = low_bits(count);
        int is_negative = ($T)-1 < 0 && count && field >> (op_min(count, $N) - 1) & 1;
        d = is_negative ? field | ~mask : field & mask""",
    ),
    I(
        "bfi.<bits>",
        "=d, a, b, start:u32, count:u32",
        """if ($N < 64) start &= 255, count &= 255;
        $U mask = low_bits(count) << start % $N; d = start < $N ? (b & ~mask) | (a << start & mask) : b""",
    ),
    I(
        "lop3.b32",
        "=d, a, b, c, table",
        "d = 0; FOR(row, 8) d |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c)",
    ),
    I(
        "prmt.b32",
        "=d, a, b, choices",
        """d = 0;
        FOR(place, 4) {
            u32 choice = choices >> 4 * place, byte = (choice & 4 ? b : a) >> 8 * (choice & 3) & 255;
            d |= (choice & 8 ? 255 * (byte >> 7) : byte) << 8 * place;
        }""",
    ),
]

# An approximate instruction gives the C library's result here, which is within the error that the manual allows.
FLOATS = [
    I(f"(?P<op>add|sub|mul)(?:.rn)?{FTZ}.<float half f64>", "=d, a, b", "d = op_$op(a, b)"),
    I(f"(?P<op>add|sub|mul)(?:.rn)?{FTZ}.sat.<f32 half>", "=d, a, b", "d = saturated(op_$op(a, b))"),
    I(f"add.{DIRECTED}{FTZ}.<f32>", "=d, a, b", "d = sum_$mode(a, b)"),
    I(f"sub.{DIRECTED}{FTZ}.<f32>", "=d, a, b", "d = sum_$mode(a, -b)"),
    I(f"mul.{DIRECTED}{FTZ}.<f32>", "=d, a, b", "d = rounded_$mode((double)a * b)"),
    I(f"fma.rn{FTZ}.<float>", "=d, a, b, c", "d = fmaf(a, b, c)"),
    I(f"fma.rn{FTZ}.sat.<f32>", "=d, a, b, c", "d = saturated(fmaf(a, b, c))"),
    I("fma.rn.<f64>", "=d, a, b, c", "d = fma(a, b, c)"),
    I(f"fma.rn{FTZ}.sat.<half>", "=d, a, b, c", "d = saturated(sticky_sum((double)a * b, c))"),
    I(f"fma.rn{FTZ}.relu.<half>", "=d, a, b, c", "d = sticky_sum((double)a * b, c); d = op_fmaxNaN(d, 0.0f)"),
    I(f"fma.rn{FTZ}.<half>", "=d, a, b, c", "d = sticky_sum((double)a * b, c)"),
    I(f"fma.{DIRECTED}{FTZ}.<f32>", "=d, a, b, c", "d = sum_$mode((double)a * b, c)"),
    I(f"div.(?:rn|full){FTZ}.<f32 f64>", "=d, a, b", "d = a / b"),
    I(f"div.approx{FTZ}.<f32>", "=d, a, b", "d = fabsf(b) > 0x1p126f ? a * flushed(1 / b) : a / b"),
    I(f"rcp.(?:rn|approx){FTZ}.<f32 f64>", "=d, a", "d = 1 / a"),
    I(f"sqrt.(?:rn|approx){FTZ}.<f32>", "=d, a", "d = sqrtf(a)"),
    I(f"rsqrt.approx{FTZ}.<f32>", "=d, a", "d = 1 / sqrtf(a)"),
    I("sqrt.rn.<f64>", "=d, a", "d = sqrt(a)"),
    I(f"rsqrt.approx{FTZ}.<f64>", "=d, a", "d = 1 / sqrt(a)"),
    I(f"(?P<function>sin|cos).approx{FTZ}.<f32>", "=d, a", "d = ${function}f(a)"),
    I(f"ex2.approx{FTZ}.<f32 half>", "=d, a", "d = exp2f(a)"),
    I(f"lg2.approx{FTZ}.<f32>", "=d, a", "d = log2f(a)"),
    I("tanh.approx.<f32 half>", "=d, a", "d = tanhf(a)"),
    I(f"neg{FTZ}.<f32 half f64>", "=d, a", "d = -a"),
    I(f"abs{FTZ}.<f32 half>", "=d, a", "d = fabsf(a)"),
    I("abs.<f64>", "=d, a", "d = fabs(a)"),
    I("copysign.<f32>", "=d, a, b", "d = copysignf(b, a)"),
    I("copysign.<f64>", "=d, a, b", "d = copysign(b, a)"),
    I(f"{EXTREME}.<f32 half f64>", "=d, a, b", "d = op_f$op$nan(a, b)"),
    I(f"{EXTREME}.<f32>", "=d, a, b, c", "d = op_f$op$nan(a, b); d = op_f$op$nan(d, c)"),
    I(
        f"{EXTREME}.abs.<f32>",
        "=d, a, b, c",
        "d = op_f$op$nan(fabsf(a), fabsf(b)); d = op_f$op$nan(d, fabsf(c))",
    ),
    I(
        f"{EXTREME}.xorsign.abs.<f32 half>",
        "=d, a, b",
        "d = op_f$op$nan(fabsf(a), fabsf(b)); d = d == d && !signbit(a) != !signbit(b) ? -d : d",
    ),
]

CHOICES = [
    I(f"setp.{COMPARISON}{FTZ}.(?P<T>[bsu](?:16|32|64)|f32|f64|b?f16)", "=d:pred, a, b", "d = op_$op(a, b)"),
    I(
        f"setp.{COMPARISON}.(?P<join>and|or|xor){FTZ}.<bits int f32 f64>",
        "=d:pred, a, b, c:pred",
        "d = op_$join(op_$op(a, b), c)",
    ),
    I(
        f"setp.{COMPARISON}.(?P<H>b?f16)x2",
        "={d}:pred, a, b",
        "FOR(i, 2) d[i] = op_$op(from_$H(a >> 16 * i & 0xffff), from_$H(b >> 16 * i & 0xffff))",
    ),
    I(f"set.{COMPARISON}{FTZ}.<f32 half>.(?P=T)", "=d, a, b", "d = op_$op(a, b)"),
    I(f"set.{COMPARISON}{FTZ}.[su]32.<bits int f32 f64>", "=d:u32, a, b", "d = -op_$op(a, b)"),
    I(f"set.{COMPARISON}{FTZ}.[su]32.(?P<T>b?f16x2)", "=d:u16, a, b", "d = -op_$op(a, b)"),
    I("selp.<data>", "=d, a, b, c:pred", "d = c ? a : b"),
]

CONVERSIONS = [
    I("mov.<data pred>", "=d, a", "d = a"),
    I("mov.<bits>", "=d, {a}", "d = 0; FOR(i, a_count) d |= (a[i] & ($U)low_bits($N / a_count)) << $N / a_count * i"),
    I("mov.<bits>", "={d}, a", "FOR(i, d_count) d[i] = a >> $N / d_count * i & ($U)low_bits($N / d_count)"),
    I(f"cvt.(?P<D>{WHOLE}).(?P<T>{WHOLE})", "=d:$D, a", "d = a"),
    I(f"cvt.sat.(?P<D>{WHOLE}).(?P<T>{WHOLE})", "=d:$D, a", "d = op_min(op_max((s128)a, LEAST($D)), MOST($D))"),
    I(f"cvt.rn.(?P<D>f32|f64).(?P<T>{WHOLE})", "=d:$D, a", "d = a"),
    I(f"cvt.{DIRECTED}{FTZ}.f32.(?P<T>[su](?:8|16|32)|f64)", "=d:f32, a", "d = rounded_$mode(a)"),
    I("cvt.rn.(?P<D>b?f16).(?P<T>[su](?:8|16|32)|f64)", "=d:$D, a", "d = sticky(a)"),
    # A double has room for the upper 53 bits. The last of them says whether any below it is set.
    I(
        "cvt.rn.(?P<D>b?f16).(?P<T>[su]64)",
        "=d:$D, a",
        "d = sticky(a / (1ll << 53) && a % 2048 ? a >> 11 << 11 | 2048 : a)",
    ),
    I(f"cvt(?:.rn)?{FTZ}.(?P<D>f32|f64|b?f16).(?P<T>f32|f64|b?f16)", "=d:$D, a", "d = a"),
    I("cvt.rz.(?P<D>b?f16).<f32>", "=d:b16, a", "d = to_$D(a); d -= fabsf(from_$D(d)) > fabsf(a)"),
    I("cvt.rn.(?P<D>b?f16)x2.<f32>", "=d:b32, a, b", "d = to_$D(a) << 16 | to_$D(b)"),
    I(f"cvt{FTZ}.sat.f32.<f32>", "=d, a", "d = saturated(a)"),
    I(f"cvt.(?P<op>r[nzmp]i){FTZ}.(?P<T>f32|f64|b?f16).(?P=T)", "=d, a", "d = op_$op(a)"),
    I(
        f"cvt.(?P<op>r[nzmp]i){FTZ}(?:.sat)?.(?P<D>{WHOLE}).(?P<T>f32|f64|b?f16)",
        "=d:$D, a",
        """double whole = op_$op(a);
        $D of_nan = $N == 64 || sizeof d == 8 ? 1ull << (8 * sizeof d - 1) : 0;
        d = a != a ? of_nan : whole <= LEAST($D) ? LEAST($D) : whole >= MOST($D) ? MOST($D) : ($D)whole""",
    ),
    I(
        "isspacep.(?P<space>shared|local)(?:::cta)?",
        "=d:pred, a:u64",
        "d = a - (u64)start_of_$space(warp, lane) < ptx.launch.${space}_bytes",
    ),
    I(f"cvta{SPACE}.(?P<T>u64)", "=d, a", "d = a + (u64)start_of_$space(warp, lane)"),
    I(f"cvta.to{SPACE}.(?P<T>u64)", "=d, a", "d = a - (u64)start_of_$space(warp, lane)"),
]

ARITHMETIC = [*INTEGERS, *BITS, *FLOATS, *CHOICES, *CONVERSIONS]
