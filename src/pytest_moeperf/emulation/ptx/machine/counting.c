// Counting a launch's traffic to global memory, and taking its waiting out of the counts.
#include "asynchronous.h"

static void add_traffic(enum CountedAs role, u64 bytes, u64 sectors) {
    if (role & READS) ptx.counts.bytes_read += bytes, ptx.counts.sectors_read += sectors;
    if (role & WRITES) ptx.counts.bytes_written += bytes, ptx.counts.sectors_written += sectors;
}

// Lanes mostly go through memory in order, and then no search is needed.
void ptx_add_to_request(u64 address, u32 size) {
    Request *request = &ptx.request;
    u64 sector = address / SECTOR;
    // Only `printf` touches more, and that is no traffic.
    if (request->count == LANES) return;
    request->bytes += size;
    if (request->count && sector <= request->highest) {
        for (u32 index = request->count; index--;)
            if (request->sectors[index] == sector) return;
    } else
        request->highest = sector;
    request->sectors[request->count++] = sector;
}

void ptx_end_request(enum CountedAs role) {
    add_traffic(role, ptx.request.bytes, ptx.request.count);
    ptx.counts.global_loads += role == READS;
    ptx.request.bytes = ptx.request.count = ptx.request.transfer = 0;
}

// The pieces of a box come row by row, so those that share a sector are neighbours.
void ptx_count_transfer(const Transfer *transfer, enum CountedAs role) {
    u64 bytes = 0, sectors = 0, previous = ~0ull, hash = 1;
    for (const Piece *piece = transfer->pieces; piece < transfer->pieces + transfer->count; piece++) {
        if (!piece->used) continue;
        u64 first = piece->global / SECTOR, last = (piece->global + piece->used - 1) / SECTOR;
        bytes += piece->used, sectors += last - first + (first != previous), previous = last;
        hash = hashed(hashed(hash, piece->global), piece->shared);
    }
    // The CuTe DSL has a whole warp issue one and the same store. ptxas makes a single instruction of that.
    if (hash == ptx.request.transfer) return;
    ptx.request.transfer = hash;
    add_traffic(role, bytes, sectors);
    ptx.counts.global_loads += role == READS;
}

// How often a warp goes round a waiting loop depends on the order in which warps run, and not on the kernel.
// So a trip is taken back if it did nothing but lead from a poll to the same poll of the same address.
void ptx_note_trip(Warp *warp, const Poll *poll) {
    int was_idle = ptx.progress == poll->progress && ptx.counts.bytes_read == poll->bytes_read_after;
    if (ptx.instruction != poll->instruction || !was_idle || ptx.counts.tensor_flops != poll->before.tensor_flops) return;
    FOR(field, COUNTS) warp->trip.all[field] = ptx.counts.all[field] - poll->before.all[field];
    warp->has_trip = 1;
}

void ptx_count_poll(Warp *warp, Poll *poll, u64 earlier_address) {
    if (warp->has_trip && warp->polled_address == earlier_address)
        FOR(field, COUNTS) ptx.counts.all[field] -= warp->trip.all[field], poll->before.all[field] -= warp->trip.all[field];
    warp->has_trip = 0, poll->bytes_read_after = ptx.counts.bytes_read;
}
