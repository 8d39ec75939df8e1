// Tensor maps, and the boxes that they describe.
#include "asynchronous.h"

// NVIDIA does not document these bits. They are where ptxas puts each field for `tensormap.replace`, and where the CuTe
// DSL's host code does. A map with any other bit set is refused. tensor_map.py writes the same layout.
// The rank, the sizes, the box and the steps are stored less one, and strides in units of 16 bytes.
typedef struct {
    u64 address;
    u32 kind : 4, rank : 3, element : 4, interleave : 2, swizzle : 2, fills_with_nan : 1, is_tf32 : 1, l2_promotion : 2;
    u32 atomicity : 2, is_large : 1, unknown : 10;
    u32 strides[4], high_strides, sizes[5];
    u8 steps[3], box[5];
} TensorMap;

enum { MOST_AXES = 5, ATOMS_OF_32 = 1, ATOMS_OF_64 = 3 };

static u32 with_bits(u32 word, u32 first, u32 count, u32 value) {
    return (word & ~(low_bits(count) << first)) | (value & low_bits(count)) << first;
}

// Like a GPU, this drops the bits of a value that its field has no room for.
void ptx_replace_in_map(void *bytes, enum Field field, u32 axis, u64 value) {
    // The manual's types 11 and 12 are the two kinds of f32, rounded to tf32. The packed ones follow.
    enum { TF32 = 11, PACKED = 13 };
    TensorMap *map = bytes;
    if (axis >= MOST_AXES) ptx_fault("a tensor map has no axis %u", axis);
    switch (field) {
    case FIELD_global_address: map->address = value; break;
    case FIELD_rank: map->rank = value; break;
    case FIELD_box_dim: map->box[axis] = value - 1; break;
    case FIELD_global_dim: map->sizes[axis] = value - 1; break;
    case FIELD_element_stride: *(u16 *)map->steps = with_bits(*(u16 *)map->steps, 3 * axis, 3, value - 1); break;
    case FIELD_interleave_layout: map->interleave = value; break;
    case FIELD_swizzle_atomicity: map->atomicity = value; break;
    case FIELD_fill_mode: map->fills_with_nan = value; break;
    case FIELD_global_stride:
        if (axis == MOST_AXES - 1) ptx_unknown("a stride beyond the last axis,");
        map->strides[axis] = value >> 4, map->high_strides = with_bits(map->high_strides, 4 * axis, 4, value >> 36);
        break;
    case FIELD_swizzle_mode:
        if (value > 3) ptx_unknown("the swizzle mode %lu,", value);
        map->swizzle = value;
        break;
    case FIELD_elemtype:
        map->element = value >= PACKED ? ELEMENT_b4 + value - PACKED : value >= TF32 ? ELEMENT_f32 + value - TF32 : value;
        map->is_tf32 |= value >= TF32 && value < PACKED;
    }
}

static u32 bits_of_element(const TensorMap *map) {
    static const u8 bits[16] = {
        [ELEMENT_u8] = 8,   [ELEMENT_u16] = 16, [ELEMENT_f16] = 16, [ELEMENT_bf16] = 16,     [ELEMENT_u32] = 32,
        [ELEMENT_s32] = 32, [ELEMENT_f32] = 32, [ELEMENT_u64] = 64, [ELEMENT_s64] = 64,      [ELEMENT_f64] = 64,
        [ELEMENT_b4] = 4,   [ELEMENT_b4_padded] = 4, [ELEMENT_b6_padded] = 6,
    };
    return bits[map->element];
}

static int is_padded(const TensorMap *map) { return map->element >= ELEMENT_b4_padded; }

static void check_map(const TensorMap *map, u32 rank, int is_store) {
    if (!~map->address) ptx_fault("the tensor map is not initialized");
    int has_known_atoms = !map->atomicity || (map->swizzle == 3 && (map->atomicity == ATOMS_OF_32 || map->atomicity == ATOMS_OF_64));
    if (map->kind & ~2 || map->unknown || map->high_strides >> 16 || !bits_of_element(map) || !has_known_atoms ||
        (map->is_tf32 && map->element != ELEMENT_f32))
        ptx_unknown("the tensor map with the flags %#x,", ((u32 *)map)[2]);
    if (map->interleave || map->steps[0] || map->steps[1] || map->steps[2]) ptx_unknown("tensor maps that interleave or skip elements,");
    if (is_store && (map->is_tf32 || is_padded(map))) ptx_unknown("stores through a tensor map of tf32 or of padded elements,");
    if (map->rank + 1u != rank) ptx_unknown("what a copy of rank %u does with a tensor map of rank %u,", rank, map->rank + 1);
    if (map->address % 16) ptx_fault("the tensor of a tensor map is not aligned to 16 bytes: it starts at <a %lx>", map->address);
}

static u32 swizzled_by(const TensorMap *map, u32 address) {
    if (map->atomicity == ATOMS_OF_32) return address ^ (address >> 7 & 3) << 5;
    if (map->atomicity == ATOMS_OF_64) return address ^ (address >> 7 & 1) << 6;
    return swizzled(address, map->swizzle);
}

// Says whether a row of the box is inside the tensor, and gives its address. That may wrap, as Triton's ragged maps need.
static int find_row(const TensorMap *map, const s32 *corner, u32 row, u64 *address) {
    *address = map->address;
    for (u32 axis = 1; axis <= map->rank; row /= map->box[axis++] + 1) {
        s64 index = (s64)corner[axis] + row % (map->box[axis] + 1);
        if (index < 0 || index > map->sizes[axis]) return 0;
        *address += index * 16 * ((u64)(map->high_strides >> 4 * (axis - 1) & 15) << 32 | map->strides[axis - 1]);
    }
    return 1;
}

// For a gather or a scatter, `place` has a column and then four rows. Otherwise it has the corner of the box.
Transfer *ptx_box(Warp *warp, u32 lane, u64 map_address, const s32 *place, u32 count, u32 rank, u32 shared, int is_store) {
    if (map_address % 64) ptx_fault("a tensor map is not aligned to 64 bytes");
    const TensorMap *map = uncounted(warp, lane, map_address, sizeof(TensorMap));
    check_map(map, rank, is_store);
    int has_own_rows = count > rank;
    u32 bits = bits_of_element(map), piece_bytes = is_padded(map) ? 2 * bits : 16, rows = 1;
    s64 width = (map->box[0] + 1) * bits / 8, first = (s64)place[0] * bits / 8, length = (map->sizes[0] + 1ll) * bits / 8;
    for (u32 axis = 1; axis < rank; axis++) rows *= map->box[axis] + 1;
    if (has_own_rows && rows != 1) ptx_fault("a gather or a scatter takes a box of one row, not %u", rows);
    if (has_own_rows) rows = count - 1;
    if (shared % 128) ptx_fault("a tile at offset %u of shared memory is not aligned to 128 bytes", shared - FIRST_SHARED);
    if (width % 16) ptx_fault("the rows of a box have %ld bytes, which is no multiple of 16", width);
    if ((s64)place[0] * bits % 128) ptx_fault("a box starts at column %d, which is not aligned to 16 bytes", place[0]);
    for (u32 axis = 0; is_store && axis < count; axis++)
        if (place[axis] < 0) ptx_fault("a store through a tensor map has the negative coordinate %d", place[axis]);
    u32 per_row = width / piece_bytes;
    // An H100 stores whole pieces, so it also writes the gap between the end of a row and the next multiple of 16 bytes.
    if (is_store) length = (length + 15) / 16 * 16;
    if (map->swizzle && per_row > 1 << map->swizzle) ptx_fault("rows of %u bytes are wider than their swizzle of %u", 16 * per_row, 16 << map->swizzle);
    if (map->swizzle && per_row < 1 << map->swizzle) ptx_unknown("rows that are narrower than their swizzle,");
    if ((u64)rows * per_row * 16 > ptx.launch.shared_bytes) ptx_fault("a box of %u rows of %ld bytes is larger than the block's shared memory", rows, width);

    Transfer *transfer = ptx_new_transfer(rows * per_row, map->element);
    transfer->piece_bytes = piece_bytes, transfer->fills_with_nan = map->fills_with_nan, transfer->rounds_to_tf32 = map->is_tf32;
    for (u32 row = 0, number = 0; row < rows; row++) {
        u64 start;
        int is_inside = has_own_rows ? find_row(map, place + row, 0, &start) : find_row(map, place, row, &start);
        for (s64 column = first; column < first + width; column += piece_bytes, number++) {
            u32 used = is_inside && column >= 0 && column < length ? op_min(length - column, piece_bytes) : 0;
            transfer->pieces[number] = (Piece){start + column, swizzled_by(map, shared + 16 * number), used};
        }
    }
    return transfer;
}
