"""Branches, barriers, and exchanges between the lanes of a warp."""

from .entry import COLLECTIVE, NAN, I, Instruction, Kind, Role

VOTE = "Block *block = warp->block; ptx_wait_at_barrier(warp, id, count)"
CLOCK = "d = warp->block->clock += lane == __builtin_ctz(lanes) ? 1000 : 0"

CONTROL = [
    I("bra(?:.uni)?", kind=Kind.BRANCH),
    I("ret|exit", kind=Kind.EXIT),
    I("trap", code='ptx_fault("the kernel trapped")'),
    # rewriting.py makes these of `brx.idx`, `call`, `bar.red`, and a `mov` from a register that changes.
    I("brx.outside", code='ptx_fault("the index of a branch is outside its table")'),
    I("call.assertfail", "message:u64, file, line, function, char_size", "ptx_fail_assertion(warp, lane, message)"),
    I("call.vprintf", "=d, format:u64, values:u64", "d = ptx_print(warp, lane, format, values)"),
    I("bar.vote", "a:pred, id, count?", f"{VOTE}; (a ? block->ayes : block->noes)[id]++", Kind.BARRIER),
    I("bar.vote.not", "a:pred, id, count?", f"{VOTE}; (a ? block->noes : block->ayes)[id]++", Kind.BARRIER),
    I("bar.result.popc", "=d", "d = warp->ayes", role=Role.UNCOUNTED),
    I("bar.result.and", "=d:pred", "d = !warp->noes", role=Role.UNCOUNTED),
    I("bar.result.or", "=d:pred", "d = warp->ayes != 0", role=Role.UNCOUNTED),
    I("read.smid.<bits int>", "=d", "d = warp->block->multiprocessor"),
    # Time passes only when it is read, so that a loop that waits for a time ends.
    I("read.(?:clock|clock64|globaltimer|globaltimer_lo).<bits int>", "=d", CLOCK),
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


def _reduction(modifiers: str, value: str, step: str) -> Instruction:
    code = f"""$T all;
    FOR_LANES(lane, lanes) {{ $T value = {value}; all = lane == first ? value : {step}; }}
    FOR_LANES(lane, lanes) d[lane] = all"""
    return I(f"redux.sync.{modifiers}", "=d, a, members:b32", code, COLLECTIVE)


BALLOT = "u32 ayes = 0; FOR_LANES(lane, lanes) ayes |= a[lane] << lane; FOR_LANES(lane, lanes) d[lane] ="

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
    I("vote.sync.uni.<pred>", "=d, a, members:b32", f"{BALLOT} ayes == lanes || !ayes", COLLECTIVE),
    I(
        "match.all.sync.<bits>",
        "={d}:b32, a, members:b32",
        """int are_equal = 1;
        FOR_LANES(lane, lanes) are_equal &= a[lane] == a[first];
        FOR_LANES(lane, lanes) d[0][lane] = are_equal ? lanes : 0, d[1][lane] = are_equal""",
        COLLECTIVE,
    ),
    I(
        "match.any.sync.<bits>",
        "=d:b32, a, members:b32",
        "FOR_LANES(lane, lanes) { d[lane] = 0; FOR_LANES(other, lanes) d[lane] |= (a[other] == a[lane]) << other; }",
        COLLECTIVE,
    ),
    _reduction("(?P<op>add|min|max|and|or|xor).(?P<T>[bsu]32)", "a[lane]", "op_$op(all, value)"),
    _reduction(f"(?P<op>min|max){NAN}.<f32>", "a[lane]", "op_f$op$nan(all, value)"),
    _reduction(f"(?P<op>min|max).abs{NAN}.<f32>", "fabsf(a[lane])", "op_f$op$nan(all, value)"),
]
