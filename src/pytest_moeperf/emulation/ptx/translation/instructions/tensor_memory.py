"""The `tcgen05` instructions of SM100."""

from .entry import COLLECTIVE, EFFECT, I, Instruction

MMA = "tcgen05.mma.cta_group::1.kind::"
# A collector only allows the hardware to keep A, which must not change either way.
COLLECTOR = "(?:.collector::a::(?:discard|fill|use|lastuse))?"
SCALED = ".block_scale(?:.block{block}|.scale_vec::{count}X)"
SHAPE = r"sync.aligned.(?P<shape>{}).x\d+(?P<pack>.(?:un)?pack::16b)?.b32"
WHOLE, HALVES = SHAPE.format("32x32b|16x64b|16x128b|16x256b"), SHAPE.format("16x32bx2")
ACCESS = '(warp, lanes, (TensorAccess){{ACCESS_$shape, p[first], {}, "$pack"[0] != 0}}, r)'


def _mma(kind: str, qualifiers: str = "", scaled_block: int = 0) -> list[Instruction]:
    scales = "a_scales, b_scales" if scaled_block else "0, 0"
    rest = "b:b64, descriptor, [a_scales], [b_scales], adds:pred" if scaled_block else "b:b64, descriptor, adds:pred"
    return [
        I(
            f"{MMA}(?P<kind>{kind}){qualifiers}{COLLECTOR}",
            f"[d], {a}, {rest}",
            f"""ptx_tensor_multiply(warp, lane, (TensorMma){{
                a, b, d, descriptor, {scales}, KIND_$kind, {scaled_block}, {a_is_in_tensor_memory}, adds}})""",
            EFFECT,
        )
        for a, a_is_in_tensor_memory in (("a:b64", 0), ("[a]", 1))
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
    I("tcgen05.fence::(?:before|after)_thread_sync"),
    I(f"tcgen05.ld.{WHOLE}", "=&r, [p]", "ptx_tensor_load" + ACCESS.format(0), COLLECTIVE),
    I(f"tcgen05.ld.{HALVES}", "=&r, [p], split", "ptx_tensor_load" + ACCESS.format("split[first]"), COLLECTIVE),
    I(f"tcgen05.st.{WHOLE}", "[p], &r", "ptx_tensor_store" + ACCESS.format(0), COLLECTIVE),
    I(f"tcgen05.st.{HALVES}", "[p], split, &r", "ptx_tensor_store" + ACCESS.format("split[first]"), COLLECTIVE),
    I("tcgen05.wait::ld.sync.aligned", "", "ptx_wait_for_loads(warp, warp->committed[TENSOR_LOADS][0])", COLLECTIVE),
    I("tcgen05.wait::st.sync.aligned", code="ptx_wait_for_groups(warp, 1, TENSOR_STORES, 0)", kind=COLLECTIVE),
    I(
        "tcgen05.cp.cta_group::1.(?:32x128b.warpx4|warpx4.32x128b)",
        "[to], from:b64",
        "ptx_tensor_copy(warp, lane, to, from, 32, 128)",
        EFFECT,
    ),
    I(
        "tcgen05.cp.cta_group::1.128x(?P<bits>128|256)b",
        "[to], from:b64",
        "ptx_tensor_copy(warp, lane, to, from, 128, $bits)",
        EFFECT,
    ),
    *_mma("f16|tf32|f8f6f4|i8"),
    *_mma("mxf8f6f4", SCALED.format(block=32, count=1) + "?", 32),
    *_mma("mxf4", SCALED.format(block=32, count=2) + "?", 32),
    *_mma("mxf4nvf4", SCALED.format(block=32, count=2), 32),
    *_mma("mxf4nvf4", SCALED.format(block=16, count=4), 16),
    I(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64",
        "[p]",
        "ptx_tensor_commit(warp, lane, p)",
        EFFECT,
    ),
]
