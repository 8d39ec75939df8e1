// Reading a matrix through its descriptor, and multiplying it. `wgmma` and `tcgen05.mma` have the same layouts.
#include "matrix.h"

Tile ptx_tile(u64 descriptor, u32 swizzle, enum Type type, int is_mn_major) {
    // The base offset means nothing without a swizzle, and Triton sets it there.
    if (swizzle && descriptor >> 49 & 7) ptx_unknown("the base offset of the matrix descriptor %#lx,", descriptor);
    return (Tile){descriptor & 0x3fff, descriptor >> 16 & 0x3fff, descriptor >> 32 & 0x3fff, type, swizzle, is_mn_major != 0};
}


// The manual's canonical layouts. Memory has lines in groups of 8, which are rows of a K-major tile, and otherwise the
// values at one K. This is the part of an address that depends on the group.
INLINE u32 offset_of_group(Tile tile, u32 group) {
    return group * (tile.is_mn_major && !tile.swizzle ? tile.leading_offset : tile.stride_offset);
}

// This is the part that depends on which 16 bytes of the line are meant.
INLINE u32 offset_of_piece(Tile tile, u32 piece) {
    if (!tile.swizzle) return piece * (tile.is_mn_major ? tile.stride_offset : tile.leading_offset);
    return (piece & low_bits(tile.swizzle)) + (piece >> tile.swizzle) * tile.leading_offset;
}

static u32 checksum_of(const u32 *words, u32 count) {
    u64 sum = 0;
    for (u32 index = 0, weight = 1; index < count; index++, weight += 0x9e3779ba) sum += (u64)words[index] * weight;
    return sum ^ sum >> 32;
}

INLINE u8 *copy_lines(Warp *warp, Tile tile, u32 first, u32 lines, const u32 *offsets, u32 pieces, u8 *restrict to, int is_issued_now) {
    const char *shared = warp->block->shared;
    u32 size = tile.is_padded ? 8 : 16;
    for (u32 group = first / 8; group < (first + lines) / 8; group++)
        for (u32 line = 0, start = offset_of_group(tile, group); line < 8; line++, start += 1 << tile.swizzle)
            for (u32 piece = 0; piece < pieces; piece++, to += size) {
                u32 address = swizzled(16 * (start + offsets[piece]), tile.swizzle);
                if (is_issued_now) ptx_check_async_read(warp, address, 16);
                memcpy(to, shared + address, 16);
            }
    return to;
}

// Copies the rows line by line, with no gaps, and returns a checksum of them.
u32 ptx_read_tile(Warp *warp, Tile tile, u32 first_row, u32 rows, u8 *bytes, int is_issued_now) {
    u32 first_line = first_row, lines = rows, first_piece = 0, pieces = tile.is_narrow ? 1 : ROW_BYTES / 16, offsets[WIDEST / 4];
    if (tile.is_mn_major) {
        u32 per_piece = 128 / bits_of(tile.type);
        first_line = 0, lines = depth_of(tile), first_piece = first_row / per_piece, pieces = rows / per_piece;
    }
    for (u32 piece = 0; piece < pieces; piece++) offsets[piece] = tile.start + offset_of_piece(tile, first_piece + piece);
    // The usual tile gets a loop of its own, which is unrolled.
    u8 *end = pieces == 2 ? copy_lines(warp, tile, first_line, lines, offsets, 2, bytes, is_issued_now)
                          : copy_lines(warp, tile, first_line, lines, offsets, pieces, bytes, is_issued_now);
    return checksum_of((u32 *)bytes, (end - bytes) / 4);
}

INLINE void decode_as(enum Type type, f32 *restrict values, const u8 *restrict bytes, u64 count) {
    if (bits_of(type) == 4)
        for (u64 pair = 0; pair < count / 2; pair++) FOR(half, 2) values[2 * pair + half] = value_of(type, bytes[pair] >> 4 * half);
    else
        for (u64 index = 0; index < count; index++)
            values[index] = value_of(type, bits_of(type) == 8 ? bytes[index] : bits_of(type) == 16 ? ((u16 *)bytes)[index] : ((u32 *)bytes)[index]);
}

void ptx_decode(Decoded *matrix, Tile tile, u32 rows, const u8 *bytes) {
    matrix->rows = rows, matrix->depth = depth_of(tile);
    matrix->row_step = tile.is_mn_major ? 1 : matrix->depth, matrix->k_step = tile.is_mn_major ? rows : 1;
    // Each type gets a loop of its own, which can be vectorized.
    FOR(type, TYPE_u8 + 1) if (type == tile.type) decode_as(type, matrix->values, bytes, rows * matrix->depth);
}

// The sums are by columns. With vectors along the strip, B is read one value at a time, and is never transposed.
// Products of these types are exact, so fusing them with the sum changes nothing.
__attribute__((optimize("fp-contract=fast")))
void ptx_multiply_strip(f32 sums[][STRIP], const Decoded *a, u32 first_row, const Decoded *b, int negates) {
    Floats left[DEEPEST][2];
    u64 depth = a->depth, row_step = b->row_step, k_step = b->k_step;
    for (u64 k = 0; k < depth; k++) {
        FOR(row, STRIP) ((f32 *)left[k])[row] = a->values[(first_row + row) * a->row_step + k * a->k_step];
        if (negates) FOR(half, 2) left[k][half] = -left[k][half];
    }
    for (u64 first = 0; first < b->rows; first += 4) {
        Floats totals[4][2] = {0};
        const f32 *right = b->values + first * row_step;
        for (u64 k = 0; k < depth; k++, right += k_step)
            FOR(column, 4) FOR(half, 2) totals[column][half] += left[k][half] * right[column * row_step];
        FOR(column, 4) FOR(half, 2) ((Floats *)sums[first + column])[half] = totals[column][half];
    }
}
