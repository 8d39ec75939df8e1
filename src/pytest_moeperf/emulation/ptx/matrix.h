// What the tensor cores' instructions may call.
#pragma once
#include "asynchronous.h"

// These are in tensor_memory.c.
u32 ptx_tensor_allocate(Warp *, u32 columns);
void ptx_tensor_free(Warp *, u32 address, u32 columns);
const u32 *ptx_tensor_load(Warp *, u32 lane, u32 address, u32 columns);
void ptx_tensor_copy(Warp *, u32 lane, u32 to, u64 from);
void ptx_tensor_multiply(Warp *, u32 lane, u32 d, u64 a, u64 b, u32 how, u32 a_scales, u32 b_scales, pred adds);
void ptx_tensor_commit(Warp *, u32 lane, u32 mbarrier);

// D = A B + C, of 16 x 8. A register has `per` values along K, four lanes make up a row, and two halves make up K.
INLINE void multiply_fragments(f32 d[4][LANES], u32 a[4][LANES], u32 b[2][LANES], f32 c[4][LANES], f32 (*value)(u32), int per) {
    typedef f32 Row __attribute__((vector_size(32), aligned(4)));
    f32 left[4][4][LANES], right[2][4][LANES], across[2][4][4][8], sums[16][8];
    FOR(i, per) {
        FOR(r, 4) for (int lane = 0; lane < LANES; lane++) left[r][i][lane] = value(a[r][lane] >> 32 / per * i);
        FOR(r, 2) for (int lane = 0; lane < LANES; lane++) right[r][i][lane] = value(b[r][lane] >> 32 / per * i);
        FOR(half, 2) FOR(quarter, 4) FOR(column, 8) across[half][i][quarter][column] = right[half][i][4 * column + quarter];
    }
    for (int row = 0; row < 8; row++) {
        Row upper = {0}, lower = {0};
        FOR(half, 2) FOR(quarter, 4) FOR(i, per) {
            upper += left[2 * half][i][4 * row + quarter] * *(Row *)across[half][i][quarter];
            lower += left[2 * half + 1][i][4 * row + quarter] * *(Row *)across[half][i][quarter];
        }
        *(Row *)sums[row] = upper, *(Row *)sums[row + 8] = lower;
    }
    FOR(r, 4) for (int lane = 0; lane < LANES; lane++) d[r][lane] = c[r][lane] + ((f32 *)sums)[r / 2 * 64 + 2 * lane + r % 2];
}
