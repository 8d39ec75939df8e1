// What the tensor cores' instructions may call.
#pragma once
#include "asynchronous.h"

enum Type { TYPE_f16, TYPE_bf16, TYPE_tf32, TYPE_e4m3, TYPE_e5m2, TYPE_e2m1, TYPE_s8, TYPE_u8, TYPE_f32, TYPE_s32 };
// Eight floats fill a vector register of most CPUs.
typedef f32 Floats __attribute__((vector_size(32), aligned(4)));

INLINE u32 bits_of(enum Type type) { return type <= TYPE_bf16 ? 16 : type == TYPE_tf32 ? 32 : type == TYPE_e2m1 ? 4 : 8; }

// The value in the lowest bits. Integers are multiplied as floats too, in which the sums of one instruction are exact.
INLINE f32 value_of(enum Type type, u32 bits) {
    switch (type) {
    case TYPE_f16: return from_f16(bits);
    case TYPE_bf16: return from_bf16(bits);
    case TYPE_tf32: return from_tf32(bits);
    case TYPE_e4m3: return from_e4m3(bits);
    case TYPE_e5m2: return from_e5m2(bits);
    case TYPE_e2m1: return from_e2m1(bits);
    case TYPE_s8: return (s8)bits;
    default: return (u8)bits;
    }
}

INLINE u32 accumulated(enum Type type, u32 bits, f32 sum, int saturates) {
    if (type == TYPE_f32) return to_f32(from_f32(bits) + sum);
    if (type == TYPE_f16) return to_f16(from_f16(bits) + sum);
    s32 old = bits, step = sum, total = old + step;
    return saturates && ((old ^ total) & (step ^ total)) < 0 ? (old < 0 ? INT32_MIN : INT32_MAX) : total;
}

// A B, of 16 x 8. A register has several values along K, four lanes make up a row, and one or two halves make up K.
INLINE void multiply_fragments(f32 d[4][LANES], u32 a[][LANES], enum Type a_type, u32 b[][LANES], enum Type b_type, int halves) {
    const int bits = bits_of(a_type), per = 32 / bits;
    f32 left[4][4][LANES], right[2][4][LANES], across[2][4][4][8], sums[16][8];
    FOR(i, per) {
        FOR(r, 2 * halves) for (int lane = 0; lane < LANES; lane++) left[r][i][lane] = value_of(a_type, a[r][lane] >> bits * i);
        FOR(r, halves) for (int lane = 0; lane < LANES; lane++) right[r][i][lane] = value_of(b_type, b[r][lane] >> bits * i);
        FOR(half, halves) FOR(quarter, 4) FOR(column, 8) across[half][i][quarter][column] = right[half][i][4 * column + quarter];
    }
    for (int row = 0; row < 8; row++) {
        Floats upper = {0}, lower = {0};
        FOR(half, halves) FOR(quarter, 4) FOR(i, per) {
            upper += left[2 * half][i][4 * row + quarter] * *(Floats *)across[half][i][quarter];
            lower += left[2 * half + 1][i][4 * row + quarter] * *(Floats *)across[half][i][quarter];
        }
        *(Floats *)sums[row] = upper, *(Floats *)sums[row + 8] = lower;
    }
    FOR(r, 4) for (int lane = 0; lane < LANES; lane++) d[r][lane] = ((f32 *)sums)[r / 2 * 64 + 2 * lane + r % 2];
}

// D = C + sums, of 16 x 8. In fp16 a register holds two neighbours in a row.
INLINE void add_fragments(u32 d[][LANES], u32 c[][LANES], f32 sums[4][LANES], enum Type type, int saturates) {
    if (type == TYPE_f16)
        FOR(r, 2) for (int lane = 0; lane < LANES; lane++)
            d[r][lane] = accumulated(type, c[r][lane], sums[2 * r][lane], 0) | accumulated(type, c[r][lane] >> 16, sums[2 * r + 1][lane], 0) << 16;
    else
        FOR(r, 4) for (int lane = 0; lane < LANES; lane++) d[r][lane] = accumulated(type, c[r][lane], sums[r][lane], saturates);
}

// ---- in_flight.c

typedef struct { const s64 *offsets; u32 count; } Registers;
enum Role { ACCUMULATOR, FRAGMENT_OF_A, LOADED };
// It starts as garbage, which is no role, and no count of fences.
typedef struct {
    u32 role, group, instruction;  // These describe the last asynchronous instruction that had the register.
    u32 is_copy;                   // That instruction had another register, which was moved here.
    u32 fences, was_accessed;      // The warp had so many fences at the register's last `wgmma`.
} RegisterState;

INLINE u32 *lanes_of(Warp *warp, Registers registers, u32 index) { return (u32 *)(warp->registers + registers.offsets[index]); }
void ptx_hold_registers(Warp *, Registers, enum Role);
void ptx_wait_for_loads(Warp *, u32 count);
void ptx_check_read(Warp *, s64 offset);
void ptx_check_write(Warp *, s64 offset);
void ptx_check_move(Warp *, s64 to, Registers from);

// ---- matrix_tiles.c

// One instruction takes 32 bytes of each row along K. Its rows of A are multiplied in strips.
enum { ROW_BYTES = 32, DEEPEST = 64, WIDEST = 256, STRIP = 16 };

// A matrix in shared memory, whose rows are those of A or the columns of B. Its address and offsets count 16 bytes.
typedef struct {
    u16 start, leading_offset, stride_offset;
    u8 type;
    u8 swizzle : 2, is_mn_major : 1;
    u8 is_padded : 1;  // Each 16 values of 4 bits are followed by 8 unused bytes.
    u8 is_narrow : 1;  // A row has only 16 bytes.
} Tile;
INLINE u32 depth_of(Tile tile) { return 8 * ROW_BYTES / (tile.is_padded ? 8 : bits_of(tile.type)); }
typedef struct { u32 rows, depth, row_step, k_step; f32 values[WIDEST * DEEPEST]; } Decoded;

Tile ptx_tile(u64 descriptor, u32 swizzle, enum Type, int is_mn_major);
u32 ptx_read_tile(Warp *, Tile, u32 first_row, u32 rows, u8 *bytes, int is_issued_now);
void ptx_decode(Decoded *, Tile, u32 rows, const u8 *bytes);
void ptx_multiply_strip(f32 sums[][STRIP], const Decoded *a, u32 first_row, const Decoded *b, int negates);

// ---- warpgroup.c

typedef struct {
    Registers d, fragment;  // The fragment is empty if A is in shared memory.
    Tile a, b;
    u32 type, adds, saturates, negates;
} Wgmma;
Tile ptx_wgmma_tile(u64 descriptor, enum Type, int is_mn_major);
void ptx_wgmma(Warp *, u32 lanes, const Wgmma *);
void ptx_wgmma_wait(Warp *, u32 left);

// ---- tensor_memory.c

enum MmaKind { KIND_f16, KIND_tf32, KIND_f8f6f4, KIND_i8, KIND_mxf8f6f4, KIND_mxf4, KIND_mxf4nvf4 };
enum Access { ACCESS_32x32b, ACCESS_16x32bx2, ACCESS_16x64b, ACCESS_16x128b, ACCESS_16x256b };
typedef struct {
    u64 a, b;
    u32 d, descriptor, a_scales, b_scales;
    u8 kind, scaled_block, a_is_in_tensor_memory, adds;
} TensorMma;
typedef struct { u32 shape, address, second_half, is_packed; } TensorAccess;

u32 ptx_tensor_allocate(Warp *, u32 columns);
void ptx_tensor_free(Warp *, u32 address, u32 columns);
void ptx_tensor_load(Warp *, u32 lanes, TensorAccess, Registers);
void ptx_tensor_store(Warp *, u32 lanes, TensorAccess, Registers);
void ptx_tensor_copy(Warp *, u32 lane, u32 to, u64 from, u32 rows, u32 row_bits);
void ptx_tensor_multiply(Warp *, u32 lane, TensorMma);
void ptx_tensor_commit(Warp *, u32 lane, u32 mbarrier);
