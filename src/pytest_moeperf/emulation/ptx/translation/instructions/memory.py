"""Loads, stores and atomics."""

from dataclasses import replace

from .entry import EFFECT, HINTS, ORDER, POLL, SHARED, SPACE, STORE, VECTOR, I, Role

LOAD = "$T *from = in_$space(warp, lane, p, $N / 8 * d_count); FOR(i, d_count) d[i] = from[i]"
WRITE = "$T *to = note_write(warp, in_$space(warp, lane, p, $N / 8 * a_count)); FOR(i, a_count) to[i] = a[i]"
CELL = "$T *cell = note_write(warp, in_$space(warp, lane, p, $N / 8)); d = *cell; warp->polled_address = (u64)cell;"
# Each register of the vector has one half or two.
ADD_HALVES = """enum { halves = sizeof "$pair" == 1 ? 1 : 2 };
    u16 *cell = note_write(warp, in_$space(warp, lane, p, 2 * halves * a_count));
    FOR(i, a_count) {
        d[i] = 0;
        FOR(half, halves) {
            d[i] |= *cell << 16 * half;
            *cell = to_$H(from_$H(*cell) + from_$H(a[i] >> 16 * half & 0xffff)), cell++;
        }
    }"""
ADD_FLOATS = """f32 *cell = note_write(warp, in_$space(warp, lane, p, 4 * a_count));
    FOR(i, a_count) d[i] = cell[i], cell[i] = flushed(flushed(cell[i]) + flushed(a[i]))"""
HALVES = "(?P<H>b?f16)(?P<pair>x2)?"
ATOM = f"atom{ORDER}*{SPACE}{ORDER}*"

LOADS = [
    I(f"ld(?:.weak)?{SPACE}{HINTS}{VECTOR}.<data>", "={d}, [p], policy?", LOAD),
    I(
        f"ld{ORDER}*{SPACE}{ORDER}*{HINTS}{VECTOR}.<data>",
        "={d}, [p], policy?",
        f"{LOAD}; warp->polled_address = (u64)from",
        POLL,
    ),
]
STORES = [
    I(f"st(?:.weak)?(?:.(?P<space>global))?{HINTS}{VECTOR}.<data>", "[p], {a}, policy?", WRITE, STORE),
    I(f"st(?:.weak)?{ORDER}*{SPACE}{ORDER}*{HINTS}{VECTOR}.<data>", "[p], {a}, policy?", WRITE, EFFECT),
]
# `red` is read as an `atom` whose result is dropped.
ATOMICS = [
    I(
        f"{ATOM}.(?P<op>add|min|max|and|or|xor|exch|inc|dec){ORDER}*{HINTS}.<int bits f64>",
        "=d, [p], a, policy?",
        f"{CELL} *cell = op_$op(d, a); ptx.progress += *cell != d",
        POLL,
    ),
    I(f"{ATOM}.cas{ORDER}*.<bits>", "=d, [p], a, b", f"{CELL} if (d == a) *cell = b; ptx.progress += *cell != d", POLL),
    I(f"{ATOM}.add{ORDER}*{HINTS}{VECTOR}.<f32>", "={d}, [p], {a}, policy?:b64", ADD_FLOATS, EFFECT),
    I(f"{ATOM}.v[24].<f32>.add{HINTS}", "={d}, [p], {a}, policy?:b64", ADD_FLOATS, EFFECT),
    I(f"{ATOM}.add.noftz{HINTS}{VECTOR}.{HALVES}", "={d}, [p], {a}, policy?", ADD_HALVES, EFFECT),
    I(f"{ATOM}.v[248].{HALVES}.add.noftz{HINTS}", "={d}, [p], {a}, policy?", ADD_HALVES, EFFECT),
]
MEMORY = [
    *(replace(load, role=Role.READS) for load in LOADS),
    *(replace(store, role=Role.WRITES) for store in STORES),
    *(replace(atomic, role=Role.READS | Role.WRITES) for atomic in ATOMICS),
    I(r"createpolicy.fractional(?:.L2::\w+)+.b64", "=d:b64, share?", "d = 0"),
    I(r"prefetch(?:.global|.param|.const)?.(?:L1|L2|L2::\w+|tensormap)", "[p]"),
    I("fence.proxy.tensormap::generic.acquire.(?:cta|cluster|gpu|sys)", "[p], size"),
    I(
        f"(?:fence|membar).proxy.async(?:{SHARED}|::generic.(?:acquire|release).sync_restrict::shared::\\w+.cluster)?",
        code="if (lane == __builtin_ctz(lanes)) warp->block->epoch = ++ptx.epochs",
    ),
    I(r"(?:fence|membar)(?:.[\w:]+)+"),
]
