"""Asynchronous copies, and mbarriers."""

from .entry import EFFECT, ORDER, POLL, SHARED, I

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
