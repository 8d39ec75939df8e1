// The tensor core of SM100, and its memory of 128 lanes by 512 columns. An address is lane << 16 | column.
#include <stdlib.h>

#include "matrix.h"

enum { ROWS = 128, COLUMNS = 512, UNIT = 32 };

u32 ptx_tensor_allocate(Warp *warp, u32 columns) {
    Block *block = warp->block;
    if (columns < UNIT || columns > COLUMNS || columns & (columns - 1)) ptx_fault("%u columns cannot be allocated", columns);
    if (!block->tensor_memory) block->tensor_memory = malloc(4 * ROWS * COLUMNS);
    for (u32 start = 0; start < COLUMNS; start += columns) {
        u32 units = low_bits(columns / UNIT) << start / UNIT;
        if (block->allocated & units) continue;
        block->allocated |= units;
        memset(block->tensor_memory + start * ROWS, GARBAGE, 4 * ROWS * columns);
        return start;
    }
    ptx_unknown("waiting for free tensor memory,");
}

// The lanes of a column are neighbours here, as those of a register are.
static u32 *cell_at(Warp *warp, u32 address, u32 lane, u32 column) {
    return warp->block->tensor_memory + ((address & 0xffff) + column) * ROWS + (address >> 16) + lane;
}

// ---- Which instructions are using which cells.

// Each bit of `strips` stands for 16 lanes.
typedef struct { u32 first, end, strips, writes; } Claim;
enum { ALL_STRIPS = 0xff, EVEN_STRIPS = 0x55 };

static void release_claim(Warp *warp, const u64 *arguments) {}

static Claim claim_of(Warp *warp, u32 address, u32 strips, u32 columns, int writes) {
    u32 lane = address >> 16, first = address & 0xffff, end = first + columns;
    if (lane % STRIP || lane >= ROWS || strips << lane / STRIP > ALL_STRIPS) ptx_fault("the access cannot start at lane %u of tensor memory", lane);
    if (end > COLUMNS || low_bits((end + UNIT - 1) / UNIT) & ~low_bits(first / UNIT) & ~warp->block->allocated)
        ptx_fault("columns %u to %u are not in allocated tensor memory", first, end - 1);
    return (Claim){first, end, strips << lane / STRIP, writes};
}

// Multiplies and copies run in order, so they cannot get in each other's way.
static void check_claim(Block *block, Claim new, enum Queue queue) {
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
        for (Pending *work = warp->pending; work < warp->pending + warp->pending_count; work++) {
            if (work->finish != release_claim || (queue == TENSOR_CORE && work->queue == TENSOR_CORE)) continue;
            Claim old = *(Claim *)work->arguments;
            if (!(old.writes || new.writes) || !(old.strips & new.strips) || old.end <= new.first || new.end <= old.first) continue;
            const char *wait = work->queue == TENSOR_LOADS    ? "`tcgen05.wait::ld`"
                               : work->queue == TENSOR_STORES ? "`tcgen05.wait::st`"
                                                              : "wait for the mbarrier of a `tcgen05.commit`";
            ptx_fault("column %u of tensor memory is still being %s by <i %u> of warp %u, which no %s has ended",
                      op_max(old.first, new.first), old.writes ? "written" : "read", work->instruction, warp->index, wait);
        }
}

// The cells stay claimed until the queue's work up to here has been waited for.
static void claim(Warp *warp, enum Queue queue, u32 address, u32 strips, u32 columns, int writes) {
    Claim new = claim_of(warp, address, strips, columns, writes);
    check_claim(warp->block, new, queue);
    memcpy(ptx_put_off(warp, 0, queue, release_claim)->arguments, &new, sizeof new);
}

void ptx_tensor_free(Warp *warp, u32 address, u32 columns) {
    check_claim(warp->block, claim_of(warp, address, ALL_STRIPS, columns, 1), TENSOR_STORES);
    warp->block->allocated &= ~(low_bits(columns / UNIT) << (address & 0xffff) / UNIT);
}

// ---- Loads and stores, which happen at once.

// The cell of a thread's register. With packing, each of these columns stands for two.
INLINE u32 *cell_of_register(Warp *warp, TensorAccess access, u32 thread, u32 index) {
    u32 lane = thread, column = index, second_half = 0;
    switch (access.shape) {
    case ACCESS_16x32bx2: lane = thread % 16, second_half = thread / 16 * access.second_half; break;
    case ACCESS_16x64b: lane = thread / 4 + thread % 2 * 8, column = 2 * index + thread / 2 % 2; break;
    case ACCESS_16x128b: lane = thread / 4 + index % 2 * 8, column = index / 2 * 4 + thread % 4; break;
    case ACCESS_16x256b: lane = thread / 4 + index / 2 % 2 * 8, column = index / 4 * 8 + thread % 4 * 2 + index % 2;
    }
    return cell_at(warp, access.address, lane, (column << access.is_packed) + second_half);
}

static void claim_for_warp(Warp *warp, u32 lanes, enum Queue queue, TensorAccess access, u32 registers) {
    u32 lane = access.address >> 16, strips = access.shape == ACCESS_32x32b ? 3 : 1;
    u32 columns = (access.shape <= ACCESS_16x32bx2 ? registers : 2 * registers) << access.is_packed;
    if (lanes != ~0u) ptx_fault("an access to tensor memory takes all 32 threads of a warp");
    if (lane / LANES != warp->index % 4 || (strips == 3 && lane % LANES))
        ptx_fault("the access from lane %u of tensor memory reaches the lanes of another warp", lane);
    claim(warp, queue, access.address, strips, columns, queue == TENSOR_STORES);
    if (access.second_half) claim(warp, queue, access.address + access.second_half, strips, columns, queue == TENSOR_STORES);
}

void ptx_tensor_load(Warp *warp, u32 lanes, TensorAccess access, Registers registers) {
    claim_for_warp(warp, lanes, TENSOR_LOADS, access, registers.count);
    ptx_hold_registers(warp, registers, LOADED);
    warp->committed[TENSOR_LOADS][0]++;
    for (u32 index = 0; index < registers.count; index++)
        for (u32 thread = 0, *values = lanes_of(warp, registers, index); thread < LANES; thread++) {
            const u32 *cell = cell_of_register(warp, access, thread, index);
            values[thread] = access.is_packed ? (cell[0] & 0xffff) | cell[ROWS] << 16 : cell[0];
        }
}

void ptx_tensor_store(Warp *warp, u32 lanes, TensorAccess access, Registers registers) {
    claim_for_warp(warp, lanes, TENSOR_STORES, access, registers.count);
    warp->committed[TENSOR_STORES][0]++;
    for (u32 index = 0; index < registers.count; index++)
        for (u32 thread = 0, *values = lanes_of(warp, registers, index); thread < LANES; thread++) {
            u32 *cell = cell_of_register(warp, access, thread, index);
            if (access.is_packed) *(u16 *)cell = values[thread], *(u16 *)(cell + ROWS) = values[thread] >> 16;
            else *cell = values[thread];
        }
}

// ---- Copies and multiplies, which happen when their commit is waited for.

static Tile tile_of(u64 descriptor, enum Type type, int is_mn_major) {
    u32 mode = descriptor >> 61, version = descriptor >> 46 & 7, offset_is_absolute = descriptor >> 52 & 1;
    if (version != 1 || offset_is_absolute || mode % 2) ptx_unknown("the matrix descriptor %#lx,", descriptor);
    return ptx_tile(descriptor, mode ? 4 - mode / 2 : 0, type, is_mn_major);
}

static void check_unchanged(u32 before, u32 now, const char *matrix) {
    if (before != now) ptx_fault("%s in shared memory was written before the instruction's `tcgen05.commit` was waited for", matrix);
}

typedef struct { Tile from; u32 to, rows, columns, checksum; } TensorCopy;
static u8 a_of_mma[ROWS * ROW_BYTES], b_of_mma[WIDEST * ROW_BYTES];

// A copy of 32 rows goes to each quarter of the lanes.
static void finish_tensor_copy(Warp *warp, const u64 *arguments) {
    TensorCopy it = *(TensorCopy *)arguments;
    check_unchanged(it.checksum, ptx_read_tile(warp, it.from, 0, it.rows, a_of_mma, 0), "the source");
    for (u32 column = 0; column < it.columns; column++)
        for (u32 lane = 0; lane < ROWS; lane++) *cell_at(warp, it.to, lane, column) = ((u32 *)a_of_mma)[lane % it.rows * it.columns + column];
}

void ptx_tensor_copy(Warp *warp, u32 lane, u32 to, u64 from, u32 rows, u32 row_bits) {
    TensorCopy it = {tile_of(from, TYPE_u8, 0), to, rows, row_bits / 32};
    it.from.is_narrow = row_bits == 128;
    it.checksum = ptx_read_tile(warp, it.from, 0, rows, a_of_mma, 1);
    claim(warp, TENSOR_CORE, to, ALL_STRIPS, it.columns, 1);
    memcpy(ptx_put_off(warp, lane, TENSOR_CORE, finish_tensor_copy)->arguments, &it, sizeof it);
}

// The instruction descriptor. The block-scaled kinds use some of its bits for their scales.
typedef union {
    u32 bits;
    struct { u32 : 3, saturates : 1, d_type : 2, : 1, a_type : 3, b_type : 3, negates_a : 1, negates_b : 1, a_is_mn_major : 1, b_is_mn_major : 1, n : 6, : 1, m : 5; };
    struct { u32 : 4, b_scale_byte : 2, : 17, has_ue8m0_scales : 1, : 5, a_scale_byte : 2; };
} MmaDescriptor;

typedef struct { Tile a, b; u32 type, rows, columns; } MmaShape;

static MmaShape shape_of(const TensorMma *it) {
    enum { NONE = -1, PLAIN_BITS = 0x1f7fffb8, SCALED_BITS = 0x78ffffb0 };
    static const s8 inputs[][8] = {
        [KIND_f16] = {TYPE_f16, TYPE_bf16, NONE, NONE, NONE, NONE, NONE, NONE},
        [KIND_tf32] = {NONE, NONE, TYPE_tf32, NONE, NONE, NONE, NONE, NONE},
        [KIND_i8] = {TYPE_u8, TYPE_s8, NONE, NONE, NONE, NONE, NONE, NONE},
        [KIND_f8f6f4] = {TYPE_e4m3, TYPE_e5m2, NONE, NONE, NONE, TYPE_e2m1, NONE, NONE},
        [KIND_mxf8f6f4] = {TYPE_e4m3, TYPE_e5m2, NONE, NONE, NONE, TYPE_e2m1, NONE, NONE},
        [KIND_mxf4 ... KIND_mxf4nvf4] = {NONE, TYPE_e2m1, NONE, NONE, NONE, NONE, NONE, NONE},
    };
    static const s8 outputs[] = {TYPE_f16, TYPE_f32, TYPE_s32, NONE};
    MmaDescriptor how = {it->descriptor};
    int a = inputs[it->kind][how.a_type], b = inputs[it->kind][how.b_type], d = it->scaled_block ? TYPE_f32 : outputs[how.d_type];
    u32 rows = 16 * how.m, columns = 8 * how.n;
    if (how.bits & ~(it->scaled_block ? SCALED_BITS : PLAIN_BITS) || a == NONE || b == NONE || d == NONE || (d == TYPE_s32) != (it->kind == KIND_i8))
        ptx_unknown("the instruction descriptor %#x,", how.bits);
    if ((rows != 64 && rows != ROWS) || !columns || columns > WIDEST) ptx_unknown("a multiply of %u x %u,", rows, columns);
    MmaShape shape = {it->a_is_in_tensor_memory ? (Tile){.type = a} : tile_of(it->a, a, how.a_is_mn_major), tile_of(it->b, b, how.b_is_mn_major), d, rows, columns};
    shape.a.is_padded = a == TYPE_e2m1 && it->kind < KIND_mxf4, shape.b.is_padded = b == TYPE_e2m1 && it->kind < KIND_mxf4;
    if ((how.a_is_mn_major && (a == TYPE_e2m1 || a == TYPE_tf32 || it->a_is_in_tensor_memory)) ||
        (how.b_is_mn_major && (b == TYPE_e2m1 || b == TYPE_tf32 || columns * bits_of(b) % 128)))
        ptx_unknown("the transposed matrix of the instruction descriptor %#x,", how.bits);
    if (shape.a.is_padded && it->a_is_in_tensor_memory) ptx_unknown("4-bit values that are padded in tensor memory,");
    return shape;
}

// With 64 rows, each quarter of the lanes holds 16 of them.
static u32 lane_of_row(MmaShape shape, u32 row) { return shape.rows == ROWS ? row : row / STRIP * LANES + row % STRIP; }

// A cell holds up to four scales of a row, and the next 32 rows are in the next column. Each quarter of the lanes has
// its own copy, which the rows of A in that quarter use.
static void apply_scales(Warp *warp, const TensorMma *it, Decoded *matrix, u32 address, u32 first_byte) {
    u32 blocks = matrix->depth / it->scaled_block;
    if (first_byte % blocks) ptx_fault("%u scales cannot start at byte %u of a cell of tensor memory", blocks, first_byte);
    for (u32 row = 0; row < matrix->rows; row++)
        for (u32 block = 0; block < blocks; block++) {
            u32 bits = *cell_at(warp, address, row % ROWS, row / LANES) >> 8 * (first_byte + block);
            f32 scale = (MmaDescriptor){it->descriptor}.has_ue8m0_scales ? from_ue8m0(bits) : from_e4m3(bits & 0x7f);
            f32 *values = matrix->values + row * matrix->row_step + block * it->scaled_block * matrix->k_step;
            for (u64 k = 0; k < it->scaled_block; k++) values[k * matrix->k_step] *= scale;
        }
}

INLINE void add_to_cells(u32 *cells, f32 sums[][STRIP], u32 columns, enum Type type, int adds, int saturates) {
    for (u32 column = 0; column < columns; column++, cells += ROWS)
        _Pragma("GCC ivdep") _Pragma("GCC unroll 1") for (int row = 0; row < STRIP; row++)
            cells[row] = accumulated(type, cells[row] & -adds, sums[column][row], saturates);
}

typedef struct { TensorMma mma; u32 a_checksum, b_checksum; } IssuedMma;
_Static_assert(sizeof(IssuedMma) <= sizeof((Pending){0}.arguments), "it must fit in the queue");

static IssuedMma read_for_mma(Warp *warp, const TensorMma *it, MmaShape shape, int is_issued_now) {
    u32 a_checksum = it->a_is_in_tensor_memory ? 0 : ptx_read_tile(warp, shape.a, 0, shape.rows, a_of_mma, is_issued_now);
    return (IssuedMma){*it, a_checksum, ptx_read_tile(warp, shape.b, 0, shape.columns, b_of_mma, is_issued_now)};
}

static void finish_mma(Warp *warp, const u64 *arguments) {
    static Decoded a, b;
    static f32 sums[WIDEST][STRIP];
    IssuedMma before = *(IssuedMma *)arguments;
    const TensorMma *it = &before.mma;
    MmaDescriptor how = {it->descriptor};
    MmaShape shape = shape_of(it);
    IssuedMma now = read_for_mma(warp, it, shape, 0);
    check_unchanged(before.a_checksum, now.a_checksum, "matrix A");
    check_unchanged(before.b_checksum, now.b_checksum, "matrix B");
    for (u32 row = 0; it->a_is_in_tensor_memory && row < shape.rows; row++)
        FOR(column, ROW_BYTES / 4) ((u32 *)(a_of_mma + row * ROW_BYTES))[column] = *cell_at(warp, it->a, lane_of_row(shape, row), column);
    ptx_decode(&a, shape.a, shape.rows, a_of_mma);
    ptx_decode(&b, shape.b, shape.columns, b_of_mma);
    if (it->scaled_block) apply_scales(warp, it, &a, it->a_scales, how.a_scale_byte), apply_scales(warp, it, &b, it->b_scales, how.b_scale_byte);
    for (u32 row = 0; row < shape.rows; row += STRIP) {
        u32 *cells = cell_at(warp, it->d, lane_of_row(shape, row), 0);
        ptx_multiply_strip(sums, &a, row, &b, how.negates_a != how.negates_b);
        if (shape.type == TYPE_f32) add_to_cells(cells, sums, shape.columns, TYPE_f32, it->adds, 0);
        else add_to_cells(cells, sums, shape.columns, shape.type, it->adds, how.saturates);
    }
}

void ptx_tensor_multiply(Warp *warp, u32 lane, TensorMma it) {
    MmaShape shape = shape_of(&it);
    u32 strips = shape.rows == ROWS ? ALL_STRIPS : EVEN_STRIPS;
    claim(warp, TENSOR_CORE, it.d, strips, shape.columns, 1);
    if (it.a_is_in_tensor_memory) {
        if (it.a >> 16 != it.d >> 16) ptx_fault("matrix A and the accumulator start at different lanes of tensor memory");
        claim(warp, TENSOR_CORE, it.a, strips, ROW_BYTES / 4, 0);
    }
    if (it.scaled_block) {
        claim(warp, TENSOR_CORE, it.a_scales, ALL_STRIPS, shape.rows / LANES, 0);
        claim(warp, TENSOR_CORE, it.b_scales, ALL_STRIPS, (shape.columns + LANES - 1) / LANES, 0);
    }
    warp->counts.tensor_flops += 2 * shape.rows * shape.columns * depth_of(shape.b);
    IssuedMma issued = read_for_mma(warp, &it, shape, 1);
    memcpy(ptx_put_off(warp, lane, TENSOR_CORE, finish_mma)->arguments, &issued, sizeof issued);
}

static void finish_commit(Warp *warp, const u64 *arguments) { ptx_mbarrier_arrive(warp, arguments[0], 1, 0); }

void ptx_tensor_commit(Warp *warp, u32 lane, u32 mbarrier) {
    Pending *work = ptx_put_off(warp, lane, TENSOR_CORE, finish_commit);
    work->arguments[0] = work->mbarrier = mbarrier;
}
