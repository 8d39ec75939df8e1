"""What each instruction does, after NVIDIA's manual "Parallel Thread Execution ISA". Anything else is refused.

An entry has a pattern for the whole opcode, its operands, and C for one lane.

- In a pattern a dot is a dot, and `<int>` is a set of types from TYPES. The type that matched is T.
- An operand has the type T unless it names another after a colon. `=d` is a result, `[p]` an address, `{v}` a vector
  with `v_count` elements, and `n?` may be left out, and is then 0.
- In the C, `$name` is a named group of the pattern, `$N` the bits of T, `$U` is T unsigned, and `$W` is twice as wide.
- With a packed type such as f16x2, the C runs for each half. With `.ftz`, subnormal floats are flushed around it.
- The C of a collective runs once for the warp, and its operands have a last index for the lane.
"""

from dataclasses import dataclass
from enum import IntEnum


class Kind(IntEnum):
    PURE = 0
    EFFECT = 1
    """It changes memory, which shows that the kernel is not stuck."""
    POLL = 2
    """A loop may repeat it until another thread acts, so others get a turn."""
    COLLECTIVE = 3
    """It waits for the lanes in the operand `members`, or else for the whole warp."""
    BARRIER = 4
    BRANCH = 5
    EXIT = 6


@dataclass(frozen=True)
class Instruction:
    pattern: str
    operands: str = ""
    code: str = ""
    kind: Kind = Kind.PURE


TYPES = {
    "int": "[su](?:16|32|64)",
    "bits": "b(?:16|32|64)",
    "half": "b?f16(?:x2)?",
    "float": "f32(?:x2)?",
    "data": "[bsu](?:8|16|32|64)|f32",
    "pred": "pred",
    "f32": "f32",
}

EFFECT, POLL, COLLECTIVE = Kind.EFFECT, Kind.POLL, Kind.COLLECTIVE
FTZ = "(?:.ftz)?"
SPACE = "(?:.(?P<space>global|shared|local|param|const)(?:::cta)?)?"
SHARED = ".shared(?:::cta|::cluster)?"
# One host thread runs everything, in one memory, so orders, scopes and hints for caches change nothing.
ORDER = "(?:.(?:relaxed|acquire|release|acq_rel|volatile|cta|cluster|gpu|sys))"
HINTS = r"(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
VECTOR = "(?:.v[248])?"
COMPARISON = "(?P<op>eq|ne|lt|le|gt|ge|lo|ls|hi|hs|equ|neu|ltu|leu|gtu|geu|num|nan)"

I = Instruction  # noqa: E741

INTEGERS = [
    I("(?P<op>add|sub|min|max).<int>", "=d, a, b", "d = op_$op(a, b)"),
    I("mul.lo.<int>", "=d, a, b", "d = a * b"),
    I("mul.hi.<int>", "=d, a, b", "d = ($W)a * b >> $N"),
    I("mul.wide.<int>", "=d:$W, a, b", "d = ($W)a * b"),
    I("mad.lo.<int>", "=d, a, b, c", "d = a * b + c"),
    I("mad.wide.<int>", "=d:$W, a, b, c:$W", "d = ($W)a * b + c"),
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
    I("popc.<bits>", "=d:u32, a", "d = __builtin_popcountll(a)"),
    I("clz.<bits>", "=d:u32, a", "d = a ? __builtin_clzll(a) - (64 - $N) : $N"),
    I("brev.<bits>", "=d, a", "d = 0; for (int bit = 0; bit < $N; bit++) d = d << 1 | (a >> bit & 1)"),
    I("bfind.(?P<T>u32)", "=d, a", "d = a ? 31 - __builtin_clz(a) : -1"),
    I("bfind.shiftamt.(?P<T>u32)", "=d, a", "d = a ? __builtin_clz(a) : -1"),
    I(
        "bfe.<int>",
        "=d, a, start:u8, count:u8",
        """$U field = start < $N ? a >> start : -(a < 0), mask = low_bits(count);
        int is_negative = ($T)-1 < 0 && count && field >> (op_min(count, $N) - 1) & 1;
        d = is_negative ? field | ~mask : field & mask""",
    ),
    I(
        "bfi.<bits>",
        "=d, a, b, start:u8, count:u8",
        "$U mask = low_bits(count) << start % $N; d = start < $N ? (b & ~mask) | (a << start & mask) : b",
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
    I(f"(?P<op>add|sub|mul)(?:.rn)?{FTZ}.<float half>", "=d, a, b", "d = op_$op(a, b)"),
    I(f"fma.rn{FTZ}.<float>", "=d, a, b, c", "d = fmaf(a, b, c)"),
    I("fma.rn.<half>", "=d, a, b, c", "d = sticky_sum((double)a * b, c)"),
    I(f"fma.r(?P<up>m|p){FTZ}.<f32>", "=d, a, b, c", "d = directed_sum((double)a * b, c, '$up' == 'p')"),
    I(f"div.(?:rn|full){FTZ}.<f32>", "=d, a, b", "d = a / b"),
    I(f"div.approx{FTZ}.<f32>", "=d, a, b", "d = fabsf(b) > 0x1p126f ? a * flushed(1 / b) : a / b"),
    I(f"rcp.(?:rn|approx){FTZ}.<f32>", "=d, a", "d = 1 / a"),
    I(f"sqrt.(?:rn|approx){FTZ}.<f32>", "=d, a", "d = sqrtf(a)"),
    I(f"rsqrt.approx{FTZ}.<f32>", "=d, a", "d = 1 / sqrtf(a)"),
    I(f"ex2.approx{FTZ}.<f32>", "=d, a", "d = exp2f(a)"),
    I(f"lg2.approx{FTZ}.<f32>", "=d, a", "d = log2f(a)"),
    I("tanh.approx.<f32>", "=d, a", "d = tanhf(a)"),
    I(f"neg{FTZ}.<f32 half>", "=d, a", "d = -a"),
    I(f"abs{FTZ}.<f32 half>", "=d, a", "d = fabsf(a)"),
    I("copysign.<f32>", "=d, a, b", "d = copysignf(b, a)"),
    I(f"min{FTZ}.<f32 half>", "=d, a, b", "d = lesser(a, b)"),
    I(f"max{FTZ}.<f32 half>", "=d, a, b", "d = greater(a, b)"),
    I(f"min{FTZ}.NaN.<f32 half>", "=d, a, b", "d = op_nan(a, b) ? NAN : lesser(a, b)"),
    I(f"max{FTZ}.NaN.<f32 half>", "=d, a, b", "d = op_nan(a, b) ? NAN : greater(a, b)"),
]

CHOICES = [
    I(f"setp.{COMPARISON}{FTZ}.(?P<T>[bsu](?:16|32|64)|f32|b?f16)", "=d:pred, a, b", "d = op_$op(a, b)"),
    I(
        f"setp.{COMPARISON}.(?P<join>and|or|xor){FTZ}.<bits int f32>",
        "=d:pred, a, b, c:pred",
        "d = op_$join(op_$op(a, b), c)",
    ),
    I("selp.<data>", "=d, a, b, c:pred", "d = c ? a : b"),
]

CONVERSIONS = [
    I("mov.<data pred>", "=d, a", "d = a"),
    I("mov.<bits>", "=d, {a}", "d = 0; FOR(i, a_count) d |= (a[i] & ($U)low_bits($N / a_count)) << $N / a_count * i"),
    I("mov.<bits>", "={d}, a", "FOR(i, d_count) d[i] = a >> $N / d_count * i & ($U)low_bits($N / d_count)"),
    I("cvt.(?P<D>[su](?:8|16|32|64)).(?P<T>[su](?:8|16|32|64))", "=d:$D, a", "d = a"),
    I("cvt.rn.f32.(?P<T>[su](?:8|16|32|64))", "=d:f32, a", "d = a"),
    I("cvt.rn.(?P<D>b?f16).(?P<T>[su](?:8|16|32))", "=d:$D, a", "d = sticky(a)"),
    I(f"cvt(?:.rn)?{FTZ}.(?P<D>f32|b?f16).(?P<T>f32|b?f16)", "=d:$D, a", "d = a"),
    I("cvt.rn.(?P<D>b?f16)x2.<f32>", "=d:b32, a, b", "d = to_$D(a) << 16 | to_$D(b)"),
    I(f"cvt{FTZ}.sat.f32.<f32>", "=d, a", "d = saturated(a)"),
    I(f"cvt.(?P<op>r[nzmp]i){FTZ}.f32.<f32>", "=d, a", "d = op_$op(a)"),
    I(
        f"cvt.(?P<op>r[nzmp]i){FTZ}.(?P<D>[su]32).<f32>",
        "=d:$D, a",
        "double least = ($D)-1 < 0 ? -0x1p31 : 0; d = a != a ? 0 : fmin(fmax(op_$op(a), least), least + 0xffffffff)",
    ),
    I("cvt.rn.satfinite.e4m3x2.<f32>", "=d:b16, a, b", "d = to_finite_e4m3(a) << 8 | to_finite_e4m3(b)"),
    I("cvt.rn.f16x2.e4m3x2", "=d, a:b16", "d = to_f16(from_e4m3(a >> 8)) << 16 | to_f16(from_e4m3(a & 255))"),
    I(f"cvta{SPACE}.(?P<T>u64)", "=d, a", "d = a + (u64)start_of_$space(warp, lane)"),
    I(f"cvta.to{SPACE}.(?P<T>u64)", "=d, a", "d = a - (u64)start_of_$space(warp, lane)"),
]

LOAD = "$T *from = in_$space(warp, lane, p, $N / 8 * d_count); FOR(i, d_count) d[i] = from[i]"
CELL = "$T *cell = in_$space(warp, lane, p, $N / 8); d = *cell; warp->polled_address = (u64)cell;"
ADD_HALVES = """u16 *cell = in_$space(warp, lane, p, $size); d = 0;
    FOR(i, $size / 2) d |= cell[i] << 16 * i, cell[i] = to_$H(from_$H(cell[i]) + from_$H(a >> 16 * i & 0xffff))"""
ADD_FLOATS = """f32 *cell = in_$space(warp, lane, p, 4 * a_count);
    FOR(i, a_count) d[i] = cell[i], cell[i] = flushed(flushed(cell[i]) + flushed(a[i]))"""
ATOM = f"atom{ORDER}*{SPACE}{ORDER}*"

# `red` is read as an `atom` whose result is dropped.
MEMORY = [
    I(f"ld(?:.weak)?{SPACE}{HINTS}{VECTOR}.<data>", "={d}, [p], policy?", LOAD),
    I(
        f"ld{ORDER}*{SPACE}{ORDER}*{HINTS}{VECTOR}.<data>",
        "={d}, [p], policy?",
        f"{LOAD}; warp->polled_address = (u64)from",
        POLL,
    ),
    I(
        f"st(?:.weak)?{ORDER}*{SPACE}{ORDER}*{HINTS}{VECTOR}.<data>",
        "[p], {a}, policy?",
        "$T *to = in_$space(warp, lane, p, $N / 8 * a_count); FOR(i, a_count) to[i] = a[i]",
        EFFECT,
    ),
    I(
        f"{ATOM}.(?P<op>add|min|max|and|or|xor|exch){ORDER}*.<int bits>",
        "=d, [p], a",
        f"{CELL} *cell = op_$op(d, a); ptx.progress += *cell != d",
        POLL,
    ),
    I(f"{ATOM}.cas{ORDER}*.<bits>", "=d, [p], a, b", f"{CELL} if (d == a) *cell = b; ptx.progress += *cell != d", POLL),
    I(f"{ATOM}.add{ORDER}*{VECTOR}.<f32>", "={d}, [p], {a}", ADD_FLOATS, EFFECT),
    I(f"{ATOM}.add.noftz.(?P<H>b?f16)x2", "=d, [p], a", ADD_HALVES.replace("$size", "4"), EFFECT),
    I(f"{ATOM}.add.noftz.(?P<H>b?f16)", "=d, [p], a", ADD_HALVES.replace("$size", "2"), EFFECT),
    I(r"createpolicy.fractional.L2::\w+.b64", "=d:b64, share?", "d = 0"),
    I(r"prefetch(?:.global|.param|.const)?.(?:L1|L2|tensormap)", "[p]"),
    I(r"(?:fence|membar)(?:.[\w:]+)+"),
]

CONTROL = [
    I("bra(?:.uni)?", kind=Kind.BRANCH),
    I("ret|exit", kind=Kind.EXIT),
    I("trap", code='ptx_fault("the kernel trapped")'),
    I("call.assertfail", code='ptx_fault("an assertion of the kernel failed")'),
    I("nanosleep.u32", "time"),
    # Launches never overlap here.
    I("griddepcontrol.(?:wait|launch_dependents)"),
    I("setmaxnreg.(?:inc|dec).sync.aligned.u32", "count"),
    I("bar(?:rier)?(?:.cta)?.sync(?:.aligned)?", "id, count?", "ptx_wait_at_barrier(warp, id, count)", Kind.BARRIER),
    I(
        "bar(?:rier)?(?:.cta)?.arrive(?:.aligned)?",
        "id, n",
        "ptx_arrive_at_barrier(warp, id[first], n[first])",
        COLLECTIVE,
    ),
]


def _shuffle(mode: str, source: str, is_inside: str) -> Instruction:
    code = f"""FOR_LANES(lane, lanes) {{
        int step = b[lane] & 31, segment = c[lane] >> 8 & 31, edge = (lane & segment) | (c[lane] & 31 & ~segment);
        int source = {source};
        d[1][lane] = source {is_inside} edge;
        source = d[1][lane] ? source : lane;
        d[0][lane] = lanes >> source & 1 ? a[source] : GARBAGE * 0x01010101u;
    }}"""
    return I(f"shfl.sync.{mode}.b32", "={d}, a, b, c, members", code, COLLECTIVE)


BALLOT = "u32 ayes = 0; FOR_LANES(lane, lanes) ayes |= a[lane] << lane; FOR_LANES(lane, lanes) d[lane] ="
# Lane 8 m + r gives the address of row r of matrix m, and each lane holds two neighbours in a row of each matrix.
FRAGMENTS = "FOR(m, $count) for (int row = 0; row < 8; row++) { u16 *values = in_$space(warp, 0, p[8 * m + row], 16);"
TRANSPOSED = "((u16 *)&v[m][4 * column + row / 2])[row % 2]"
MATRICES = f".sync.aligned(?:.m8n8|.x(?P<count>[124]))+{{}}(?:.m8n8)?{SPACE}.b16"

WARPS = [
    I("bar.warp.sync", "members", kind=COLLECTIVE),
    I("activemask.b32", "=d", "d = lanes"),
    I(
        "elect.sync",
        "={d}, members",
        "FOR_LANES(lane, lanes) d[0][lane] = first, d[1][lane] = lane == first",
        COLLECTIVE,
    ),
    _shuffle("up", "lane - step", ">="),
    _shuffle("down", "lane + step", "<="),
    _shuffle("bfly", "lane ^ step", "<="),
    _shuffle("idx", "(lane & segment) | (step & ~segment)", "<="),
    I("vote.sync.ballot.b32", "=d, a:pred, members", f"{BALLOT} ayes", COLLECTIVE),
    I("vote.sync.any.<pred>", "=d, a, members:b32", f"{BALLOT} ayes != 0", COLLECTIVE),
    I("vote.sync.all.<pred>", "=d, a, members:b32", f"{BALLOT} ayes == lanes", COLLECTIVE),
    I(
        "match.any.sync.<bits>",
        "=d:b32, a, members:b32",
        "FOR_LANES(lane, lanes) { d[lane] = 0; FOR_LANES(other, lanes) d[lane] |= (a[other] == a[lane]) << other; }",
        COLLECTIVE,
    ),
    I(
        "redux.sync.(?P<op>add|min|max|and|or|xor).(?P<T>[bsu]32)",
        "=d, a, members",
        """$T all = a[first];
        FOR_LANES(lane, lanes & (lanes - 1)) all = op_$op(all, a[lane]);
        FOR_LANES(lane, lanes) d[lane] = all""",
        COLLECTIVE,
    ),
    I("ldmatrix" + MATRICES.format(""), "={v}, [p]", FRAGMENTS + "memcpy(&v[m][4 * row], values, 16); }", COLLECTIVE),
    I("stmatrix" + MATRICES.format(""), "[p], {v}", FRAGMENTS + "memcpy(values, &v[m][4 * row], 16); }", COLLECTIVE),
    I(
        "ldmatrix" + MATRICES.format(".trans"),
        "={v}, [p]",
        f"{FRAGMENTS} FOR(column, 8) {TRANSPOSED} = values[column]; }}",
        COLLECTIVE,
    ),
    I(
        "stmatrix" + MATRICES.format(".trans"),
        "[p], {v}",
        f"{FRAGMENTS} FOR(column, 8) values[column] = {TRANSPOSED}; }}",
        COLLECTIVE,
    ),
    I(
        "mma.sync.aligned.m16n8k16.row.col.f32.(?P<H>b?f16).(?P=H).f32",
        "={d}:f32, {a}, {b}, {c}:f32",
        "multiply_fragments(d, a, b, c, from_$H, 2)",
        COLLECTIVE,
    ),
    I(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32",
        "={d}:f32, {a}, {b}, {c}:f32",
        "multiply_fragments(d, a, b, c, from_e4m3, 4)",
        COLLECTIVE,
    ),
]

COPY = f"cp.async.c[ag]{SHARED}.global(?:.L2::\\d+B)?"
TILE = "cp.async.bulk.tensor.[1-5]d"
# These act for all their lanes at once.
WAIT = "if (lane == __builtin_ctz(lanes)) ptx_wait_for_groups(warp, lanes, {}, left)"

ASYNCHRONOUS = [
    I(COPY, "[to], [from], size", "ptx_copy(warp, lane, to, from, size, size)", EFFECT),
    I(COPY, "[to], [from], size, used", "ptx_copy(warp, lane, to, from, size, used)", EFFECT),
    I("cp.async.commit_group", code="warp->committed[COPIES][lane]++"),
    I("cp.async.wait_group", "left", WAIT.format("COPIES")),
    I("cp.async.wait_all", code="warp->committed[COPIES][lane]++; ptx_wait_for_groups(warp, 1u << lane, COPIES, 0)"),
    I(f"mbarrier.init{SHARED}.b64", "[p], count", "ptx_mbarrier_init(warp, p, count)", EFFECT),
    I(f"mbarrier.arrive{ORDER}*{SHARED}.b64", "=state, [p]", "ptx_mbarrier_arrive(warp, p, 1, 0)", EFFECT),
    I(f"mbarrier.arrive{ORDER}*{SHARED}.b64", "=state, [p], n", "ptx_mbarrier_arrive(warp, p, n, 0)", EFFECT),
    I(
        f"mbarrier.arrive.expect_tx{ORDER}*{SHARED}.b64",
        "=state, [p], bytes",
        "ptx_mbarrier_arrive(warp, p, 1, bytes)",
        EFFECT,
    ),
    I(
        f"mbarrier.(?:try|test)_wait.parity{ORDER}*{SHARED}.b64",
        "=d:pred, [p], parity, time?",
        "d = ptx_mbarrier_has_passed(warp, p, parity)",
        POLL,
    ),
    I(
        f"{TILE}{SHARED}.global(?:.tile)?.mbarrier::complete_tx::bytes(?:.cta_group::1)?(?:.L2::cache_hint)?",
        "[to], [map], {place}:s32, [mbarrier], policy?",
        "ptx_move_tile(warp, lane, map, place, place_count, to, mbarrier)",
        EFFECT,
    ),
    I(
        f"{TILE}.global.shared::cta(?:.tile)?.bulk_group(?:.L2::cache_hint)?",
        "[map], {place}:s32, [from], policy?",
        "ptx_move_tile(warp, lane, map, place, place_count, from, 0)",
        EFFECT,
    ),
    I("cp.async.bulk.commit_group", code="warp->committed[BULK_STORES][lane]++"),
    I("cp.async.bulk.wait_group(?:.read)?", "left", WAIT.format("BULK_STORES")),
]

TENSOR_MEMORY = [
    I(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32",
        "[p], columns",
        "*(u32 *)in_shared(warp, first, p[first], 4) = ptx_tensor_allocate(warp, columns[first])",
        COLLECTIVE,
    ),
    I("tcgen05.dealloc.cta_group::1.sync.aligned.b32", "p, n", "ptx_tensor_free(warp, p[first], n[first])", COLLECTIVE),
    I("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned"),
    I("tcgen05.fence::(?:before|after)_thread_sync|tcgen05.wait::ld.sync.aligned"),
    I("tcgen05.cp.cta_group::1.32x128b.warpx4", "[to], from:b64", "ptx_tensor_copy(warp, lane, to, from)", EFFECT),
    I(
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.(?:block16|scale_vec::4X)(?:.collector::a::discard)?",
        "[d], a:b64, b:b64, how, [a_scales], [b_scales], adds:pred",
        "ptx_tensor_multiply(warp, lane, d, a, b, how, a_scales, b_scales, adds)",
        EFFECT,
    ),
    I(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64",
        "[p]",
        "ptx_tensor_commit(warp, lane, p)",
        EFFECT,
    ),
    I(
        r"tcgen05.ld.sync.aligned.32x32b.x\d+.b32",
        "={d}, [p]",
        """FOR_LANES(lane, lanes) {
            const u32 *row = ptx_tensor_load(warp, lane, p[lane], d_count);
            FOR(i, d_count) d[i][lane] = row[i];
        }""",
        COLLECTIVE,
    ),
]

INSTRUCTIONS = [
    *INTEGERS,
    *BITS,
    *FLOATS,
    *CHOICES,
    *CONVERSIONS,
    *MEMORY,
    *CONTROL,
    *WARPS,
    *ASYNCHRONOUS,
    *TENSOR_MEMORY,
]
