// What instructions may call to start asynchronous work, and to wait for it.
#pragma once
#include "machine.h"

Pending *ptx_put_off(Warp *, u32 lane, enum Queue, void (*finish)(Warp *, const u64 *));
void ptx_wait_for_groups(Warp *, u32 lanes, enum Queue, u32 left);
int ptx_finish_awaited(Block *);
void ptx_finish_all(Warp *);
void ptx_copy(Warp *, u32 lane, u32 to, u64 from, u32 size, u32 used);
void ptx_mbarrier_init(Warp *, u32 address, u32 count);
void ptx_mbarrier_invalidate(Warp *, u32 address);
u32 ptx_mbarrier_arrive(Warp *, u32 address, u32 count, s32 bytes);
u32 ptx_mbarrier_leave(Warp *, u32 address, u32 count);
void ptx_mbarrier_track_copies(Warp *, u32 lane, u32 address, int is_counted);
int ptx_mbarrier_has_passed(Warp *, u32 address, u32 parity);

// These are the codes in a tensor map. The padded types have 16 values in each 16 bytes of shared memory.
enum Element {
    ELEMENT_u8, ELEMENT_u16, ELEMENT_u32, ELEMENT_s32, ELEMENT_u64, ELEMENT_s64, ELEMENT_f16, ELEMENT_f32, ELEMENT_f32_ftz,
    ELEMENT_f64, ELEMENT_bf16, ELEMENT_b4, ELEMENT_b4_padded, ELEMENT_b6_padded,
    ELEMENT_b32 = ELEMENT_u32, ELEMENT_b64 = ELEMENT_u64,
};
enum Reduction { NO_REDUCTION, REDUCE_add, REDUCE_min, REDUCE_max, REDUCE_and, REDUCE_or, REDUCE_xor };
enum Field {
    FIELD_global_address, FIELD_rank, FIELD_box_dim, FIELD_global_dim, FIELD_global_stride, FIELD_element_stride,
    FIELD_elemtype, FIELD_interleave_layout, FIELD_swizzle_mode, FIELD_swizzle_atomicity, FIELD_fill_mode,
};

// Of these 16 bytes of shared memory, `used` are inside the tensor. A store keeps what it has read in `bytes`.
typedef struct {
    u64 global;
    u32 shared, used;
    u8 bytes[16];
} Piece;

typedef struct Transfer {
    struct Transfer *next, *previous;  // All are in one list, so that those of a launch that fails are freed.
    u32 count, piece_bytes, element, fills_with_nan, rounds_to_tf32;
    Piece pieces[];
} Transfer;

// These are in bulk_copies.c, tensor_map.c and counting.c.
Transfer *ptx_new_transfer(u32 count, enum Element);
Transfer *ptx_range(Warp *, u64 global, u32 shared, u32 size, enum Element);
Transfer *ptx_box(Warp *, u32 lane, u64 map, const s32 *place, u32 count, u32 rank, u32 shared, int is_store);
void ptx_bulk_load(Warp *, u32 lane, Transfer *, u32 mbarrier);
void ptx_bulk_store(Warp *, u32 lane, Transfer *, enum Reduction);
void ptx_drop_transfers(void);
void ptx_count_transfer(const Transfer *, enum CountedAs);
void ptx_replace_in_map(void *map, enum Field, u32 axis, u64 value);

// A swizzle of so many bits trades the 16-byte pieces of a row, by the number of the 128-byte line that they are in.
INLINE u32 swizzled(u32 address, u32 bits) { return address ^ (address >> 7 & low_bits(bits)) << 4; }

// The tensor cores and TMA reach shared memory through the async proxy. This is called when such a read is issued.
// The fence may be the writer's or the reader's, so any in the block will do. The read is of at most 16 bytes.
INLINE void ptx_check_async_read(Warp *warp, u32 address, u32 size) {
    in_shared(warp, 0, address, size);
    Write write = warp->block->writes[address / 16];
    if (write.epoch == warp->block->epoch)
        ptx_fault("a `fence.proxy.async` is missing: offset %u of shared memory is read through the async proxy, with no "
                  "such fence since it was written by <i %u>", address - FIRST_SHARED, write.instruction);
}
