"""Branches, barriers, and exchanges between the lanes of a warp."""

from .entry import COLLECTIVE, I, Instruction, Kind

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
]
