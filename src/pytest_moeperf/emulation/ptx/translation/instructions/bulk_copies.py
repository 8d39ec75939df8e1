"""TMA: copies of ranges and of boxes, and the tensor maps that describe boxes."""

from .asynchronous import WAIT
from .entry import COLLECTIVE, EFFECT, SHARED, SPACE, I

HINT = "(?:.L2::cache_hint)?"
RANK = "tensor.(?P<rank>[1-5])d"
REDUCTION = "(?P<op>add|min|max|and|or|xor)"
# Compilers put the mode before the spaces, or after them.
TILE, GATHER, SCATTER = "(?:.tile)?", "(?:.tile(?:::gather4)?)?", "(?:.tile(?:::scatter4)?)?"
SIGNALS = ".mbarrier::complete_tx::bytes"
RANGE = "ptx_range(warp, global, shared, size, {})"
BOX = "ptx_box(warp, lane, map, place, place_count, $rank, shared, {})"
REPLACE = f"tensormap.replace.tile.(?P<field>{{}}){SPACE}.b1024.(?P<T>b32|b64)"
REPLACED = "ptx_replace_in_map(in_$space(warp, lane, p, 64), FIELD_$field, {}, value); ptx.accesses[lane] = 0"

BULK_COPIES = [
    I(
        f"cp.async.bulk{SHARED}.global{SIGNALS}{HINT}",
        "[shared], [global], size, [mbarrier], policy?",
        f"ptx_bulk_load(warp, lane, {RANGE.format('ELEMENT_u8')}, mbarrier)",
        EFFECT,
    ),
    I(
        f"cp.async.bulk.global.shared::cta.bulk_group{HINT}",
        "[global], [shared], size, policy?",
        f"ptx_bulk_store(warp, lane, {RANGE.format('ELEMENT_u8')}, NO_REDUCTION)",
        EFFECT,
    ),
    I(
        f"cp.reduce.async.bulk.global.shared::cta.bulk_group{HINT}.{REDUCTION}(?:.noftz)?"
        f".(?P<E>[bsuf](?:32|64)|b?f16){HINT}",
        "[global], [shared], size, policy?",
        f"ptx_bulk_store(warp, lane, {RANGE.format('ELEMENT_$E')}, REDUCE_$op)",
        EFFECT,
    ),
    I(
        f"cp.async.bulk.{RANK}{GATHER}{SHARED}.global{GATHER}{SIGNALS}(?:.cta_group::1|.L2::cache_hint)*",
        "[shared], [map], {place}:s32, [mbarrier], policy?",
        f"ptx_bulk_load(warp, lane, {BOX.format(0)}, mbarrier)",
        EFFECT,
    ),
    I(
        f"cp.async.bulk.{RANK}{SCATTER}.global.shared::cta{SCATTER}.bulk_group{HINT}",
        "[map], {place}:s32, [shared], policy?",
        f"ptx_bulk_store(warp, lane, {BOX.format(1)}, NO_REDUCTION)",
        EFFECT,
    ),
    I(
        f"cp.reduce.async.bulk.{RANK}.global.shared::cta.{REDUCTION}{TILE}.bulk_group{HINT}",
        "[map], {place}:s32, [shared], policy?",
        f"ptx_bulk_store(warp, lane, {BOX.format(1)}, REDUCE_$op)",
        EFFECT,
    ),
    I(f"cp.async.bulk.prefetch.L2.global{HINT}", "[global], size, policy?"),
    I(f"cp.async.bulk.prefetch.{RANK}.L2.global{GATHER}{HINT}", "[map], {place}, policy?"),
    I("cp.async.bulk.commit_group", code="warp->committed[BULK_READS][lane]++, warp->committed[BULK_STORES][lane]++"),
    I("cp.async.bulk.wait_group.read", "left", WAIT.format("BULK_READS")),
    I("cp.async.bulk.wait_group", "left", f"{WAIT.format('BULK_READS')}; {WAIT.format('BULK_STORES')}"),
    I(
        REPLACE.format("global_address|rank|elemtype|interleave_layout|swizzle_mode|swizzle_atomicity|fill_mode"),
        "[p], value",
        REPLACED.format(0),
        EFFECT,
    ),
    I(
        REPLACE.format("box_dim|global_dim|global_stride|element_stride"),
        "[p], axis:u32, value",
        REPLACED.format("axis"),
        EFFECT,
    ),
    I(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.(?:cta|cluster|gpu|sys).sync.aligned",
        "[to], [from], size",
        "memcpy(uncounted(warp, first, to[first], 128), in_shared(warp, first, from[first], 128), 128)",
        COLLECTIVE,
    ),
]
