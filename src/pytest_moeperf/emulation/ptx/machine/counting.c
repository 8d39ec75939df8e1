// Counting a launch's traffic to global memory, and taking its waiting out of the counts.
#include "asynchronous.h"

static void add_traffic(enum CountedAs role, u64 bytes, u64 sectors) {
    if (role & READS) ptx.warp->counts.bytes_read += bytes, ptx.warp->counts.sectors_read += sectors;
    if (role & WRITES) ptx.warp->counts.bytes_written += bytes, ptx.warp->counts.sectors_written += sectors;
}

// A lane brings a new sector unless an earlier one has it. This takes vectors, since a kernel may do little but load.
static u32 distinct_sectors(const u32 *numbers, const u32 *sizes) {
    typedef s32 Eight __attribute__((vector_size(32), aligned(4)));
    const Eight places = {0, 1, 2, 3, 4, 5, 6, 7};
    Eight sectors[LANES / 8], is_old[LANES / 8];
    FOR(part, LANES / 8) {
        is_old[part] = ((const Eight *)sizes)[part] == 0;
        sectors[part] = ((const Eight *)numbers)[part] | is_old[part];
    }
    FOR(lane, LANES) FOR(part, LANES / 8)
        if (part >= lane / 8) is_old[part] |= (sectors[part] == ((s32 *)sectors)[lane]) & (places + 8 * part > lane);
    // A true comparison is -1.
    s32 distinct = LANES;
    for (int lane = 0; lane < LANES; lane++) distinct += ((s32 *)is_old)[lane];
    return distinct;
}

// A sector's number wraps after 128 GiB, which is harmless within one instruction.
void ptx_count_accesses(enum CountedAs role) {
    u32 sectors[LANES], sizes[LANES], bytes = 0;
    for (int lane = 0; lane < LANES; lane++) bytes += sizes[lane] = ptx.accesses[lane] >> ADDRESS_BITS;
    if (!bytes) return;
    for (int lane = 0; lane < LANES; lane++) sectors[lane] = ptx.accesses[lane] / SECTOR;
    add_traffic(role, bytes, distinct_sectors(sectors, sizes));
    ptx.warp->counts.global_loads += role == READS;
    memset(ptx.accesses, 0, sizeof ptx.accesses);
}

// The pieces of a box come row by row, so those that share a sector are neighbours.
void ptx_count_transfer(const Transfer *transfer, enum CountedAs role) {
    u64 bytes = 0, sectors = 0, previous = ~0ull, hash = hashed((u64)ptx.warp, ptx.warp->counts.warp_instructions);
    for (const Piece *piece = transfer->pieces; piece < transfer->pieces + transfer->count; piece++) {
        if (!piece->used) continue;
        u64 first = piece->global / SECTOR, last = (piece->global + piece->used - 1) / SECTOR;
        bytes += piece->used, sectors += last - first + (first != previous), previous = last;
        hash = hashed(hashed(hash, piece->global), piece->shared);
    }
    // The CuTe DSL has a whole warp issue one and the same store. ptxas makes a single instruction of that.
    if (hash == ptx.last_transfer) return;
    ptx.last_transfer = hash;
    add_traffic(role, bytes, sectors);
    ptx.warp->counts.global_loads += role == READS;
}

// How often a warp goes round a waiting loop depends on the order in which warps run, and not on the kernel.
// So the trip that led to a repeated poll is taken back, unless the warp did some work on it.
void ptx_count_poll(Warp *warp, Counts before, int repeats) {
    Poll *earlier = &warp->poll;
    int has_worked = before.bytes_read != earlier->after.bytes_read || before.bytes_written != earlier->after.bytes_written ||
                     before.tensor_flops != earlier->after.tensor_flops;
    if (repeats && !has_worked)
        FOR(field, COUNTS) warp->counts.all[field] -= before.all[field] - earlier->before.all[field];
    else
        earlier->before = before;
    earlier->after = warp->counts;
}
