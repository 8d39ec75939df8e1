"""The `wgmma` instructions of SM90, and the checks that in_flight.py puts before other instructions."""

from .entry import COLLECTIVE, I, Instruction, Role
from .matrix import FP8, INT8

MMA = r"wgmma.mma_async.sync.aligned.m64n\d+"
# Operands that a type does not have are 0, which neither negates nor transposes.
REST = "b:b64, adds:pred, a_sign?:s32, b_sign?:s32"
ISSUE = """ptx_wgmma(warp, lanes, &(Wgmma){{
    .d = d, .type = TYPE_$D, .adds = adds[first], .saturates = "$before$after"[0],
    .negates = (a_sign[first] < 0) != (b_sign[first] < 0),
    .b = ptx_wgmma_tile(b[first], TYPE_$B, b_is_transposed[first]), {}}})"""


def _wgmma(depth: int, d: str, a: str, b: str) -> list[Instruction]:
    """The manual puts `.satfinite` before the types, and its examples put it after them."""
    pattern = f"{MMA}k{depth}(?P<before>.satfinite)?.(?P<D>{d}).(?P<A>{a}).(?P<B>{b})(?P<after>.satfinite)?"
    from_shared = ISSUE.format(".a = ptx_wgmma_tile(a[first], TYPE_$A, a_is_transposed[first])")
    from_registers = ISSUE.format(".a = {.type = TYPE_$A}, .fragment = a")
    return [
        I(pattern, f"=&d, a:b64, {REST}, a_is_transposed?, b_is_transposed?", from_shared, COLLECTIVE),
        I(pattern, f"=&d, &a, {REST}, b_is_transposed?", from_registers, COLLECTIVE),
    ]


WARPGROUP = [
    *_wgmma(16, "f32", "b?f16", "(?P=A)"),
    *_wgmma(16, "f16", "f16", "f16"),
    *_wgmma(8, "f32", "tf32", "tf32"),
    *_wgmma(32, "f32|f16", FP8, FP8),
    *_wgmma(32, "s32", INT8, INT8),
    I("wgmma.fence.sync.aligned", code="warp->wgmma_fences++", kind=COLLECTIVE),
    I("wgmma.commit_group.sync.aligned", code="warp->committed[WGMMA][0]++, ptx.progress++", kind=COLLECTIVE),
    I("wgmma.wait_group.sync.aligned", "left", "ptx_wgmma_wait(warp, left[first])", COLLECTIVE),
    I("check.(?P<access>read|write)", "&r", "ptx_check_$access(warp, r.offsets[0])", role=Role.UNCOUNTED),
    I("check.move", "&to, &from", "ptx_check_move(warp, to.offsets[0], from)", role=Role.UNCOUNTED),
]
