"""Loads, stores and atomics."""

from .entry import EFFECT, HINTS, ORDER, POLL, SPACE, VECTOR, I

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
