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
    note_write(warp, to);
}

void ptx_copy(Warp *warp, u32 lane, u32 to, u64 from, u32 size, u32 used) {
    if (used > size) ptx_fault("a copy of %u bytes is told to read %u", size, used);
    if (used) aligned(0, (u64)tensor_bytes(from, used), size);
    if (used) note_access(lane, from, used);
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
    warp->polled_address = (u64)(warp->block->shared + address);
    ptx.progress += passed;
    return passed;
}
