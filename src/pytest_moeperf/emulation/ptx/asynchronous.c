// Copies that run beside the threads. Their target is garbage from their start, and they end only when waited for.
#include <stdlib.h>

#include "asynchronous.h"

Pending *ptx_put_off(Warp *warp, u32 lane, enum Queue queue, void (*finish)(Warp *, const u64 *)) {
    if (warp->pending_count == warp->pending_room)
        warp->pending = realloc(warp->pending, (warp->pending_room += 256) * sizeof(Pending));
    Pending *work = warp->pending + warp->pending_count++;
    *work = (Pending){finish, queue, lane, queue <= BULK_STORES ? warp->committed[queue][lane] : 0, 0, ptx.instruction};
    return work;
}

// Finishes the work for which the condition holds, in the order in which it was started.
#define FINISH_WHERE(warp, condition)                                                      \
    do {                                                                                   \
        Pending *kept = warp->pending, *end = kept + warp->pending_count;                  \
        u32 current = ptx.instruction;                                                     \
        for (Pending *work = kept; work < end; work++)                                     \
            if (condition)                                                                 \
                ptx.warp = warp, ptx.instruction = work->instruction, work->finish(warp, work->arguments); \
            else                                                                           \
                *kept++ = *work;                                                           \
        warp->pending_count = kept - warp->pending, ptx.instruction = current;             \
    } while (0)

void ptx_wait_for_groups(Warp *warp, u32 lanes, enum Queue queue, u32 left) {
    FINISH_WHERE(warp, work->queue == queue && lanes >> work->lane & 1 && work->group + left < warp->committed[queue][work->lane]);
}

void ptx_finish_all(Warp *warp) { FINISH_WHERE(warp, 1); }

// The tensor core works in order, and an arrival that tracks a thread's copies follows them.
static int comes_before(const Pending *work, const Pending *due) {
    if (work > due || work->queue != due->queue) return 0;
    return due->queue == TENSOR_CORE || (due->queue == COPIES && work->lane == due->lane);
}

// Finishes the oldest work that signals the mbarrier, and says whether there was any.
static int finish_next_signal(Block *block, u32 mbarrier) {
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
        for (Pending *due = warp->pending; due < warp->pending + warp->pending_count; due++)
            if (due->mbarrier == mbarrier) {
                FINISH_WHERE(warp, work == due || comes_before(work, due));
                ptx.progress++;
                return 1;
            }
    return 0;
}

// The block can do nothing else, so some work that signals an awaited mbarrier ends. The seed says whose.
int ptx_finish_awaited(Block *block) {
    for (u32 turn = 0, first = ptx_random(block->warp_count); turn < block->warp_count; turn++) {
        u32 awaited = block->warps[(first + turn) % block->warp_count].awaited_mbarrier;
        if (awaited && finish_next_signal(block, awaited)) return 1;
    }
    return 0;
}

static void finish_copy(Warp *warp, const u64 *arguments) {
    char *to = (char *)arguments[0], *from = (char *)arguments[1];
    u64 size = arguments[2], used = arguments[3];
    if (used == 16) memcpy(to, from, 16);
    else memcpy(memset(to, 0, size), from, used);
}

void ptx_copy(Warp *warp, u32 lane, u32 to, u64 from, u32 size, u32 used) {
    if (used > size) ptx_fault("a copy of %u bytes is told to read %u", size, used);
    if (used) aligned(0, (u64)tensor_bytes(from, used), size);
    u64 arguments[] = {(u64)memset(in_shared(warp, lane, to, size), GARBAGE, size), from, size, used};
    memcpy(ptx_put_off(warp, lane, COPIES, finish_copy)->arguments, arguments, sizeof arguments);
}

// PTX leaves the layout of these 8 bytes open.
typedef struct {
    u64 phase : 1, count : 20, missing : 20;
    s64 bytes : 23;
} Mbarrier;

static Mbarrier *mbarrier_at(Warp *warp, u32 address) {
    u64 *bits = in_shared(warp, 0, address, 8);
    if (*bits == ~0ull) ptx_fault("the mbarrier at offset %u of shared memory is not initialized", address - FIRST_SHARED);
    return (Mbarrier *)bits;
}

void ptx_mbarrier_init(Warp *warp, u32 address, u32 count) {
    if (!count || count >> 20) ptx_fault("an mbarrier cannot wait for %u arrivals", count);
    *(Mbarrier *)in_shared(warp, 0, address, 8) = (Mbarrier){.count = count, .missing = count};
}

// A pipeline's last signals are often never awaited. On a GPU they have long arrived.
void ptx_mbarrier_invalidate(Warp *warp, u32 address) {
    while (finish_next_signal(warp->block, address)) continue;
    ptx.warp = warp;
    memset(mbarrier_at(warp, address), GARBAGE, sizeof(Mbarrier));
}

// Returns the parity of the phase that was arrived in.
u32 ptx_mbarrier_arrive(Warp *warp, u32 address, u32 count, s32 bytes) {
    Mbarrier *it = mbarrier_at(warp, address);
    u32 phase = it->phase;
    if (count > it->missing) ptx_fault("too many arrive at the mbarrier at offset %u of shared memory", address - FIRST_SHARED);
    it->missing -= count, it->bytes += bytes;
    if (!it->missing && !it->bytes) it->phase ^= 1, it->missing = it->count;
    return phase;
}

u32 ptx_mbarrier_leave(Warp *warp, u32 address, u32 count) {
    mbarrier_at(warp, address)->count -= count;
    return ptx_mbarrier_arrive(warp, address, count, 0);
}

static void finish_tracking(Warp *warp, const u64 *arguments) { ptx_mbarrier_arrive(warp, arguments[0], 1, 0); }

// An arrival follows the thread's copies so far. If the mbarrier's count leaves it out, it is added now.
void ptx_mbarrier_track_copies(Warp *warp, u32 lane, u32 address, int is_counted) {
    mbarrier_at(warp, address)->missing += !is_counted;
    Pending *work = ptx_put_off(warp, lane, COPIES, finish_tracking);
    work->arguments[0] = work->mbarrier = address;
}

int ptx_mbarrier_has_passed(Warp *warp, u32 address, u32 parity) {
    int passed = mbarrier_at(warp, address)->phase != (parity & 1);
    warp->awaited_mbarrier = passed ? 0 : address;
    ptx.progress += passed;
    return passed;
}

// NVIDIA does not document a tensor map. These are the fields whose meaning is known from maps of known tensors, and a
// map with any other bit set is refused. Sizes are stored less one, and strides in units of 16 bytes.
typedef struct {
    u64 address;
    u32 kind : 4, rank : 3, type : 4, unknown_1 : 2, swizzle : 2, unknown_2 : 3, fills_l2 : 1, unknown_3 : 2, is_large : 1, unknown_4 : 10;
    u32 strides[4], high_strides, sizes[5];
    u8 steps[3], box[5];
} TensorMap;

static u32 element_bits(const TensorMap *map, u32 rank) {
    enum { U16 = 1, BF16 = 10, FOUR_BITS = 11 };
    u32 bits = map->type == FOUR_BITS ? 4 : map->type == U16 || map->type == BF16 ? 16 : 0;
    u32 unknown = (map->kind & ~2) | map->unknown_1 | map->unknown_2 | map->unknown_3 | map->unknown_4 | map->high_strides;
    if (!bits || unknown || map->steps[0] || map->steps[1] || map->steps[2])
        ptx_unknown("the tensor map with the flags %#x,", ((u32 *)map)[2]);
    if (map->rank + 1u != rank) ptx_unknown("what a copy of rank %u does with a tensor map of rank %u,", rank, map->rank + 1);
    return bits;
}

enum Move { SPOIL, LOAD, LOOK, STORE };

// What lies outside the tensor is loaded as zeros, and is not stored.
// For a load this returns the bytes of the box, and for a store a hash of what it reads.
static u64 move_box(Warp *warp, const u64 *arguments, enum Move move) {
    const TensorMap *map = (TensorMap *)arguments[0];
    const s32 *place = (s32 *)(arguments + 4);
    u32 rank = arguments[1], shared = arguments[2], bits = element_bits(map, rank), rows = 1;
    s64 width = (map->box[0] + 1) * bits / 8, first = (s64)place[0] * bits / 8, length = (map->sizes[0] + 1ll) * bits / 8;
    if (shared % 128) ptx_fault("a tile at offset %u of shared memory is not aligned to 128 bytes", shared - FIRST_SHARED);
    if (first % 16 || width % 16 || (map->swizzle && width != 16 << map->swizzle)) ptx_unknown("a tile with rows of %ld bytes from %ld on,", width, first);
    for (u32 axis = 1; axis < rank; axis++) rows *= map->box[axis] + 1;
    u64 hash = 0;
    for (u32 row = 0; row < rows; row++) {
        u64 start = map->address;
        int inside = 1;
        for (u32 axis = 1, rest = row; axis < rank; rest /= map->box[axis++] + 1) {
            s64 index = (s64)place[axis] + rest % (map->box[axis] + 1);
            inside &= 0 <= index && index <= map->sizes[axis];
            start += index * 16 * map->strides[axis - 1];
        }
        for (s64 column = first; column < first + width; column += 16) {
            u8 *piece = in_shared(warp, 0, swizzled(shared + row * width + column - first, map->swizzle), 16);
            s64 used = inside && column >= 0 ? op_min(length - column, 16) : 0;
            if (move < LOOK) memset(piece, move == SPOIL ? GARBAGE : 0, 16);
            if (move == LOAD && used > 0) memcpy(piece, tensor_bytes(start + column, used), used);
            if (move == STORE && used > 0) memcpy(tensor_bytes(start + column, used), piece, used);
            for (s64 byte = 0; move >= LOOK && byte < used; byte++) hash = hashed(hash, piece[byte]);
        }
    }
    return move < LOOK ? rows * width : hash;
}

static void finish_load(Warp *warp, const u64 *arguments) { ptx_mbarrier_arrive(warp, arguments[3], 0, -move_box(warp, arguments, LOAD)); }

// A GPU may read the source at any time between the start of a store and its end.
static void finish_store(Warp *warp, const u64 *arguments) {
    if (move_box(warp, arguments, STORE) != arguments[3])
        ptx_fault("the tile at offset %lu of shared memory was written while it was being stored", arguments[2] - FIRST_SHARED);
}

// A load signals an mbarrier, and a store has none.
void ptx_move_tile(Warp *warp, u32 lane, u64 map, const s32 *place, u32 rank, u32 shared, u32 mbarrier) {
    Pending *work = ptx_put_off(warp, lane, mbarrier ? BULK_LOADS : BULK_STORES, mbarrier ? finish_load : finish_store);
    u64 arguments[] = {(u64)in_(warp, lane, map, sizeof(TensorMap)), rank, shared, work->mbarrier = mbarrier};
    memcpy(work->arguments, arguments, sizeof arguments);
    memcpy(work->arguments + 4, place, rank * sizeof *place);
    if (mbarrier) move_box(warp, work->arguments, SPOIL);
    else work->arguments[3] = move_box(warp, work->arguments, LOOK);
}
