"""Asynchronous copies, and mbarriers."""

from .entry import EFFECT, ORDER, POLL, SHARED, I, Instruction, Role

COPY = f"cp.async.c[ag]{SHARED}.global"
PREFETCH = r"(?:.L2::\d+B)?"
MBARRIER = f"{ORDER}*{SHARED}.b64"
# These act for all their lanes at once.
WAIT = "if (lane == __builtin_ctz(lanes)) ptx_wait_for_groups(warp, lanes, {}, left)"


def _copies(hint: str, policy: str) -> list[Instruction]:
    pattern, start = f"{COPY}{hint}{PREFETCH}", "ptx_copy(warp, lane, to, from, size, {})"
    return [
        I(pattern, f"[to], [from], size{policy}", start.format("size"), EFFECT, Role.READS),
        I(pattern, f"[to], [from], size, used{policy}", start.format("used"), EFFECT, Role.READS),
        I(pattern, f"[to], [from], size, ignores:pred{policy}", start.format("ignores ? 0 : size"), EFFECT, Role.READS),
    ]


ASYNCHRONOUS = [
    *_copies("", ""),
    *_copies(".L2::cache_hint", ", policy"),
    I("cp.async.commit_group", code="warp->committed[COPIES][lane]++"),
    I("cp.async.wait_group", "left", WAIT.format("COPIES")),
    I("cp.async.wait_all", code="warp->committed[COPIES][lane]++; ptx_wait_for_groups(warp, 1u << lane, COPIES, 0)"),
    I(f"mbarrier.init{MBARRIER}", "[p], count", "ptx_mbarrier_init(warp, p, count)", EFFECT),
    I(f"mbarrier.inval{MBARRIER}", "[p]", "ptx_mbarrier_invalidate(warp, p)", EFFECT),
    I(f"mbarrier.expect_tx{MBARRIER}", "[p], bytes", "ptx_mbarrier_arrive(warp, p, 0, bytes)", EFFECT),
    I(f"mbarrier.complete_tx{MBARRIER}", "[p], bytes", "ptx_mbarrier_arrive(warp, p, 0, -bytes)", EFFECT),
    # The state that an arrival returns is opaque. Ours is the parity of its phase.
    I(f"mbarrier.arrive{MBARRIER}", "=state, [p]", "state = ptx_mbarrier_arrive(warp, p, 1, 0)", EFFECT),
    I(
        f"mbarrier.arrive(?:.noComplete)?{MBARRIER}",
        "=state, [p], count",
        "state = ptx_mbarrier_arrive(warp, p, count, 0)",
        EFFECT,
    ),
    I(
        f"mbarrier.arrive.expect_tx{MBARRIER}",
        "=state, [p], bytes",
        "state = ptx_mbarrier_arrive(warp, p, 1, bytes)",
        EFFECT,
    ),
    I(f"mbarrier.arrive_drop{MBARRIER}", "=state, [p]", "state = ptx_mbarrier_leave(warp, p, 1)", EFFECT),
    I(f"mbarrier.arrive_drop{MBARRIER}", "=state, [p], count", "state = ptx_mbarrier_leave(warp, p, count)", EFFECT),
    I(
        f"mbarrier.(?:try|test)_wait(?:.parity)?{MBARRIER}",
        "=d:pred, [p], parity, time?",
        "d = ptx_mbarrier_has_passed(warp, p, parity)",
        POLL,
    ),
    I(f"cp.async.mbarrier.arrive{MBARRIER}", "[p]", "ptx_mbarrier_track_copies(warp, lane, p, 0)", EFFECT),
    I(f"cp.async.mbarrier.arrive.noinc{MBARRIER}", "[p]", "ptx_mbarrier_track_copies(warp, lane, p, 1)", EFFECT),
]
