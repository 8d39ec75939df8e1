// The tensor core of SM100, and its memory of 128 lanes by 512 columns. An address is lane << 16 | column.
#include <stdlib.h>

#include "matrix.h"

enum { ROWS = 128, COLUMNS = 512, UNIT = 32 };

u32 ptx_tensor_allocate(Warp *warp, u32 columns) {
    Block *block = warp->block;
    if (columns < UNIT || columns > COLUMNS || columns & (columns - 1)) ptx_fault("%u columns cannot be allocated", columns);
    if (!block->tensor_memory) block->tensor_memory = memset(malloc(4 * ROWS * COLUMNS), GARBAGE, 4 * ROWS * COLUMNS);
    for (u32 start = 0; start < COLUMNS; start += columns) {
        u32 units = low_bits(columns / UNIT) << start / UNIT;
        if (!(block->allocated & units)) return block->allocated |= units, start;
    }
    ptx_unknown("waiting for free tensor memory,");
}

static u32 *cells(Warp *warp, u32 address, u32 row, u32 columns) {
    u32 column = address & 0xffff, end = column + columns;
    row += address >> 16;
    if (row >= ROWS || end > COLUMNS || low_bits((end + UNIT - 1) / UNIT) & ~low_bits(column / UNIT) & ~warp->block->allocated)
        ptx_fault("columns %u to %u of lane %u are not in allocated tensor memory", column, end - 1, row);
    return warp->block->tensor_memory + row * COLUMNS + column;
}

void ptx_tensor_free(Warp *warp, u32 address, u32 columns) {
    cells(warp, address, 0, columns);
    warp->block->allocated &= ~(low_bits(columns / UNIT) << (address & 0xffff) / UNIT);
}

const u32 *ptx_tensor_load(Warp *warp, u32 lane, u32 address, u32 columns) {
    if (address >> 16 != warp->index % 4 * LANES) ptx_fault("lane %u of tensor memory belongs to another warp", address >> 16);
    return cells(warp, address, lane, columns);
}

// This describes a matrix in shared memory. Addresses and steps are in units of 16 bytes.
typedef union {
    u64 bits;
    struct { u64 start : 14, : 2, step_along : 14, : 2, step_down : 14, version : 3, offset_and_mode : 4, : 8, swizzle : 3; };
} Matrix;

// The 16 bytes with this number in a row. Rows come in groups of 8.
static const u8 *piece_of(Warp *warp, Matrix matrix, u32 row, u32 piece) {
    if (matrix.version != 1 || matrix.offset_and_mode || matrix.swizzle % 2) ptx_unknown("the matrix descriptor %#lx,", matrix.bits);
    u32 bits = matrix.swizzle ? 4 - matrix.swizzle / 2 : 0;
    u32 place = matrix.start + row / 8 * matrix.step_down + (row % 8 << bits) + piece * (bits ? 1 : matrix.step_along);
    return in_shared(warp, 0, swizzled(16 * place, bits), 16);
}

// 32 rows of 16 bytes go to each quarter of the lanes.
static void finish_spreading(Warp *warp, const u64 *arguments) {
    for (u32 row = 0; row < ROWS; row++)
        memcpy(cells(warp, arguments[0], row, 4), piece_of(warp, (Matrix){arguments[1]}, row % LANES, 0), 16);
}

void ptx_tensor_copy(Warp *warp, u32 lane, u32 to, u64 from) {
    memcpy(ptx_put_off(warp, lane, TENSOR_CORE, finish_spreading)->arguments, (u64[]){to, from}, 2 * sizeof(u64));
}

enum { DEPTH = 64, SCALED = 16, WIDEST = 256 };

// A row of 4-bit values, times the four scales that lie in one cell.
static void decode_row(Warp *warp, u64 matrix, u32 scales, u32 row, f32 *values, u32 stride) {
    u32 cell = *cells(warp, scales + row / LANES, row % ROWS, 1);
    for (u32 block = 0; block < DEPTH / SCALED; block++) {
        const u8 *codes = piece_of(warp, (Matrix){matrix}, row, block / 2) + block % 2 * 8;
        f32 scale = from_e4m3(cell >> 8 * block & 0x7f), decoded[SCALED];
        for (u32 k = 0; k < SCALED; k++) decoded[k] = from_e2m1(*(u64 *)codes >> 4 * k & 15) * scale;
        FOR(k, SCALED) values[(SCALED * block + k) * stride] = decoded[k];
    }
}

static void finish_multiply(Warp *warp, const u64 *arguments) {
    static f32 left[DEPTH], right[DEPTH][WIDEST];
    u64 d = arguments[0], a = arguments[1], b = arguments[2], columns = arguments[3], adds = arguments[6];
    for (u32 column = 0; column < columns; column++) decode_row(warp, b, arguments[5], column, &right[0][column], WIDEST);
    for (u32 row = 0; row < ROWS; row++) {
        f32 *out = (f32 *)cells(warp, d, row, columns);
        decode_row(warp, a, arguments[4], row, left, 1);
        for (u32 first = 0; first < columns; first += 64) {
            f32 sums[64] = {0};
            for (u32 k = 0; k < DEPTH; k++)
                for (u32 column = 0; column < 64; column++) sums[column] += left[k] * right[k][first + column];
            for (u32 column = 0; column < 64; column++) out[first + column] = sums[column] + (adds ? out[first + column] : 0);
        }
    }
}

void ptx_tensor_multiply(Warp *warp, u32 lane, u32 d, u64 a, u64 b, u32 how, u32 a_scales, u32 b_scales, pred adds) {
    // Both matrices are E2M1 and run along K, the scales are UE4M3, and M is 128. Only N may vary.
    enum { KNOWN = 1 << 7 | 1 << 10 | 1 << 27, N_FIELD = 63 << 17 };
    u32 columns = (how & N_FIELD) >> 17 << 3;
    if ((how & ~N_FIELD) != KNOWN || columns % 64 || columns > WIDEST) ptx_unknown("the instruction descriptor %#x,", how);
    u64 arguments[] = {d, a, b, columns, a_scales, b_scales, adds};
    memcpy(ptx_put_off(warp, lane, TENSOR_CORE, finish_multiply)->arguments, arguments, sizeof arguments);
}

static void finish_commit(Warp *warp, const u64 *arguments) { ptx_mbarrier_arrive(warp, arguments[0], 1, 0); }

void ptx_tensor_commit(Warp *warp, u32 lane, u32 mbarrier) {
    Pending *work = ptx_put_off(warp, lane, TENSOR_CORE, finish_commit);
    work->arguments[0] = work->mbarrier = mbarrier;
}
