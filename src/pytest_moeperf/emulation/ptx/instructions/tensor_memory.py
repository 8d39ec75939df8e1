"""The `tcgen05` instructions of SM100."""

from .entry import COLLECTIVE, EFFECT, I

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
