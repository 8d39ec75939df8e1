// The copies of TMA. Each is a list of pieces that is made when it is issued, and it ends only when waited for.
#include <search.h>
#include <stdlib.h>

#include "asynchronous.h"

static Transfer transfers = {&transfers, &transfers};

Transfer *ptx_new_transfer(u32 count, enum Element element) {
    Transfer *transfer = malloc(sizeof(Transfer) + count * sizeof(Piece));
    *transfer = (Transfer){.count = count, .piece_bytes = 16, .element = element};
    insque(transfer, &transfers);
    return transfer;
}

static void drop_transfer(Transfer *transfer) { remque(transfer), free(transfer); }

void ptx_drop_transfers(void) {
    while (transfers.next != &transfers) drop_transfer(transfers.next);
}

Transfer *ptx_range(Warp *warp, u64 global, u32 shared, u32 size, enum Element element) {
    if ((global | shared | size) % 16) ptx_fault("a bulk copy's size and addresses must be multiples of 16 bytes");
    if (size) in_shared(warp, 0, op_min((u64)shared + size - 16, ~15u), 16), tensor_bytes(global, size);
    Transfer *transfer = ptx_new_transfer(size / 16, element);
    for (u32 offset = 0; offset < size; offset += 16) transfer->pieces[offset / 16] = (Piece){global + offset, shared + offset, 16};
    return transfer;
}

#define FOR_PIECES(piece, transfer) for (Piece *piece = transfer->pieces; piece < transfer->pieces + transfer->count; piece++)

static Pending *put_off_transfer(Warp *warp, u32 lane, enum Queue queue, void (*finish)(Warp *, const u64 *), Transfer *transfer) {
    Pending *work = ptx_put_off(warp, lane, queue, finish);
    work->arguments[0] = (u64)transfer;
    return work;
}

// Ties go to the even neighbour, as in the code that Triton puts in the place of TMA on older GPUs.
static u32 nearest_tf32(u32 bits) { return isfinite(from_f32(bits)) ? (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu : bits; }

static void finish_bulk_load(Warp *warp, const u64 *arguments) {
    Transfer *transfer = (Transfer *)arguments[0];
    FOR_PIECES(piece, transfer) {
        char *to = warp->block->shared + piece->shared;
        if (piece->used == 16) memcpy(to, (void *)piece->global, 16);
        else memcpy(memset(to, transfer->fills_with_nan ? GARBAGE : 0, transfer->piece_bytes), (void *)piece->global, piece->used);
        if (transfer->rounds_to_tf32) FOR(i, 4)((u32 *)to)[i] = nearest_tf32(((u32 *)to)[i]);
    }
    ptx_mbarrier_arrive(warp, arguments[1], 0, -(transfer->count * transfer->piece_bytes));
    drop_transfer(transfer);
}

void ptx_bulk_load(Warp *warp, u32 lane, Transfer *transfer, u32 mbarrier) {
    in_shared(warp, lane, mbarrier, 8);
    if (ptx.launch.counts) ptx_count_transfer(transfer, READS);
    FOR_PIECES(piece, transfer) {
        if (piece->used) tensor_bytes(piece->global, piece->used);
        memset(in_shared(warp, lane, piece->shared, 16), GARBAGE, 16);
        warp->block->writes[piece->shared / 16] = (Write){0};
    }
    Pending *work = put_off_transfer(warp, lane, BULK_LOADS, finish_bulk_load, transfer);
    work->arguments[1] = work->mbarrier = mbarrier;
}

// A GPU may read the source at any time between the start of a store and the wait for its reads.
static void finish_bulk_read(Warp *warp, const u64 *arguments) {
    Transfer *transfer = (Transfer *)arguments[0];
    FOR_PIECES(piece, transfer)
        if (memcmp(piece->bytes, warp->block->shared + piece->shared, piece->used))
            ptx_fault("the tile at offset %u of shared memory was written while it was being stored", transfer->pieces->shared - FIRST_SHARED);
}

#define REDUCE(type, bits, result)                                                   \
    for (u32 i = 0; i < piece->used / (bits / 8); i++) {                             \
        u##bits *cell = (u##bits *)piece->global + i;                                \
        type a = from_##type(*cell), b = from_##type(((u##bits *)piece->bytes)[i]);  \
        *cell = to_##type(result);                                                   \
    }                                                                                \
    return
#define REDUCE_WHOLE(type, bits) \
    REDUCE(type, bits, how == REDUCE_add ? a + b : how == REDUCE_min ? op_min(a, b) : how == REDUCE_max ? op_max(a, b) : \
                       how == REDUCE_and ? a & b : how == REDUCE_or ? a | b : a ^ b)
#define REDUCE_HALF(type) REDUCE(type, 16, how == REDUCE_add ? a + b : how == REDUCE_min ? op_fmin(a, b) : op_fmax(a, b))

static void reduce_piece(const Piece *piece, enum Element element, enum Reduction how) {
    if (element == ELEMENT_u32) { REDUCE_WHOLE(u32, 32); }
    if (element == ELEMENT_s32) { REDUCE_WHOLE(s32, 32); }
    if (element == ELEMENT_u64) { REDUCE_WHOLE(u64, 64); }
    if (element == ELEMENT_s64) { REDUCE_WHOLE(s64, 64); }
    if (element == ELEMENT_f16 && how <= REDUCE_max) { REDUCE_HALF(f16); }
    if (element == ELEMENT_bf16 && how <= REDUCE_max) { REDUCE_HALF(bf16); }
    if (element == ELEMENT_f32 && how == REDUCE_add) { REDUCE(f32, 32, flushed(flushed(a) + flushed(b))); }
    if (element == ELEMENT_f64 && how == REDUCE_add) { REDUCE(f64, 64, a + b); }
    ptx_unknown("this reduction on elements of type %u,", element);
}

static void finish_bulk_store(Warp *warp, const u64 *arguments) {
    Transfer *transfer = (Transfer *)arguments[0];
    FOR_PIECES(piece, transfer)
        if (arguments[1] == NO_REDUCTION) memcpy((void *)piece->global, piece->bytes, piece->used);
        else reduce_piece(piece, transfer->element, arguments[1]);
    drop_transfer(transfer);
    ptx.progress++;
}

// A wait with `.read` frees the source, but the target is written only at a full wait, or when the block ends.
void ptx_bulk_store(Warp *warp, u32 lane, Transfer *transfer, enum Reduction how) {
    if (transfer->element == ELEMENT_s64 && how >= REDUCE_and) ptx_fault("TMA has no `and`, `or` or `xor` on s64: it is an illegal instruction");
    FOR_PIECES(piece, transfer) {
        memcpy(piece->bytes, in_shared(warp, lane, piece->shared, 16), 16);
        if (piece->used) tensor_bytes(piece->global, piece->used), ptx_check_async_read(warp, piece->shared, 16);
    }
    if (ptx.launch.counts) ptx_count_transfer(transfer, how == NO_REDUCTION ? WRITES : READS | WRITES);
    put_off_transfer(warp, lane, BULK_READS, finish_bulk_read, transfer);
    put_off_transfer(warp, lane, BULK_STORES, finish_bulk_store, transfer)->arguments[1] = how;
}
