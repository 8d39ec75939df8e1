// `wgmma` of SM90. Each of a warpgroup's four warps multiplies its own 16 rows, when it issues the instruction.
#include "matrix.h"

Tile ptx_wgmma_tile(u64 descriptor, enum Type type, int is_mn_major) {
    u32 mode = descriptor >> 62;
    return ptx_tile(descriptor, mode ? 4 - mode : 0, type, is_mn_major);
}

typedef struct { Tile a, b; u32 a_rows, b_rows, a_checksum, b_checksum; } WgmmaReads;
static u8 a_of_wgmma[STRIP * ROW_BYTES], b_of_wgmma[WIDEST * ROW_BYTES];

static WgmmaReads read_for_wgmma(Warp *warp, WgmmaReads reads, int is_issued_now) {
    if (reads.a_rows) reads.a_checksum = ptx_read_tile(warp, reads.a, warp->index % 4 * STRIP, STRIP, a_of_wgmma, is_issued_now);
    reads.b_checksum = ptx_read_tile(warp, reads.b, 0, reads.b_rows, b_of_wgmma, is_issued_now);
    return reads;
}

// A GPU may read shared memory at any time until the wait.
static void finish_wgmma(Warp *warp, const u64 *arguments) {
    WgmmaReads before = *(WgmmaReads *)arguments, now = read_for_wgmma(warp, before, 0);
    if (now.a_checksum != before.a_checksum || now.b_checksum != before.b_checksum)
        ptx_fault("matrix %s in shared memory was written between `wgmma.mma_async` and the `wgmma.wait_group` that waits for it",
                  now.a_checksum != before.a_checksum ? "A" : "B");
}

// Each 8 columns are laid out in registers as the result of `mma.m16n8` is.
INLINE void add_to_registers(Warp *warp, const Wgmma *it, f32 sums[][STRIP], enum Type type) {
    const int per_group = type == TYPE_f16 ? 2 : 4;
    for (u32 group = 0; group < it->d.count / per_group; group++, sums += 8) {
        f32 fragment[4][LANES];
        u32 d[4][LANES], kept = it->adds ? ~0u : 0;
        FOR(r, 4) _Pragma("GCC unroll 1") for (int row = 0; row < 8; row++)
            FOR(quarter, 4) fragment[r][4 * row + quarter] = sums[2 * quarter + r % 2][r / 2 * 8 + row];
        FOR(r, per_group) for (int lane = 0; lane < LANES; lane++) d[r][lane] = lanes_of(warp, it->d, per_group * group + r)[lane] & kept;
        add_fragments(d, d, fragment, type, it->saturates);
        FOR(r, per_group) memcpy(lanes_of(warp, it->d, per_group * group + r), d[r], sizeof d[r]);
    }
}

void ptx_wgmma(Warp *warp, u32 lanes, const Wgmma *it) {
    static Decoded a, b;
    static f32 sums[WIDEST][STRIP];
    u32 columns = it->d.count * (it->type == TYPE_f16 ? 4 : 2);
    if (lanes != ~0u || (warp->index | 3) >= warp->block->warp_count) ptx_fault("`wgmma.mma_async` takes all 128 threads of a warpgroup");
    if (columns % 8 || columns > WIDEST || (it->fragment.count && it->fragment.count != 4)) ptx_unknown("this number of registers,");
    ptx_hold_registers(warp, it->fragment, FRAGMENT_OF_A);
    ptx_hold_registers(warp, it->d, ACCUMULATOR);
    WgmmaReads reads = read_for_wgmma(warp, (WgmmaReads){it->a, it->b, it->fragment.count ? 0 : STRIP, columns}, 1);
    memcpy(ptx_put_off(warp, 0, WGMMA, finish_wgmma)->arguments, &reads, sizeof reads);
    for (u32 r = 0; r < it->fragment.count; r++)
        FOR(row, 8) memcpy(a_of_wgmma + (r % 2 * 8 + row) * ROW_BYTES + r / 2 * 16, lanes_of(warp, it->fragment, r) + 4 * row, 16);
    ptx_decode(&a, it->a, STRIP, a_of_wgmma);
    ptx_decode(&b, it->b, columns, b_of_wgmma);
    ptx_multiply_strip(sums, &a, 0, &b, it->negates);
    warp->counts.tensor_flops += 2 * STRIP * columns * b.depth;
    if (it->type == TYPE_f32) add_to_registers(warp, it, sums, TYPE_f32);
    else if (it->type == TYPE_s32) add_to_registers(warp, it, sums, TYPE_s32);
    else add_to_registers(warp, it, sums, TYPE_f16);
}

// A group ends for the whole warpgroup at once. CUTLASS relies on that: one thread then releases the shared memory.
void ptx_wgmma_wait(Warp *warp, u32 left) {
    u32 committed = warp->committed[WGMMA][0], awaited = committed - op_min(left, committed);
    Warp *first = warp - warp->index % 4, *end = op_min(first + 4, warp->block->warps + warp->block->warp_count);
    u32 is_issued = 1, has_ended = 0;
    for (Warp *other = first; other < end; other++) {
        is_issued &= !other->alive || other->committed[WGMMA][0] >= awaited;
        has_ended |= other->waited[WGMMA] >= awaited;
    }
    warp->waits_for_warpgroup = !is_issued;
    if (!is_issued) return;
    for (Warp *other = first; other < end && !has_ended; other++)
        ptx_wait_for_groups(other, 1, WGMMA, other->committed[WGMMA][0] - op_min(awaited, other->committed[WGMMA][0]));
    warp->waited[WGMMA] = op_max(warp->waited[WGMMA], awaited);
    ptx.warp = warp, ptx.progress++;
}
