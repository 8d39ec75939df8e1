// Runs a launch on one thread. Each warp runs until it must wait, so that a missing barrier shows.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "asynchronous.h"

enum Status { DONE, FAULT, UNKNOWN };
// A block that makes this many rounds lets the others have a turn, in case it is waiting for one of them.
enum { ROUNDS_A_TURN = 100000 };
// Waiting blocks are tried again after this many new ones.
enum { WAVE = 64 };
// An mbarrier that is tried so often, while nothing else happens, will never pass.
enum { MOST_TRIES = 256 };
// A deadlock is described by so many blocks.
enum { SHOWN_BLOCKS = 3 };

struct Machine ptx;
char ptx_message[4096];
static jmp_buf ending;
static Block **live, *spare;
static u32 live_count, *order, started, wave_end;
static void start_wave(void);

#define SAY(...) snprintf(ptx_message + strlen(ptx_message), sizeof ptx_message - strlen(ptx_message), __VA_ARGS__)

static __attribute__((noreturn)) void end(enum Status status, const char *message, va_list values) {
    vsnprintf(ptx_message, sizeof ptx_message, message, values);
    const u32 *place = ptx.warp->block->place;
    if (status == FAULT) SAY("\n  in warp %u of block (%u, %u, %u),", ptx.warp->index, place[0], place[1], place[2]);
    SAY(" at <i %u>", ptx.instruction);
    longjmp(ending, status);
}

void ptx_fault(const char *message, ...) {
    va_list values;
    va_start(values, message);
    end(FAULT, message, values);
}

void ptx_unknown(const char *message, ...) {
    va_list values;
    va_start(values, message);
    end(UNKNOWN, message, values);
}

void ptx_find_tensor(u64 address, u32 size) {
    for (const Span *span = ptx.launch.tensors; span < ptx.launch.tensors + ptx.launch.tensor_count; span++)
        if (span->start <= address && (u128)address + size <= span->end) {
            ptx.recent_tensor = *span;
            return;
        }
    ptx_fault("an access of %u bytes is outside the GPU's tensors, at <a %lx>", size, address);
}

// In a launch that is counted it is always the last, with which a shuffle changes nothing.
u32 ptx_random(u32 below) {
    if (ptx.launch.counts) return below - 1;
    ptx.random = ptx.random * 6364136223846793005u + 1442695040888963407u;
    return (ptx.random >> 32) * below >> 32;
}

static void shuffle(u32 *numbers, u32 count) {
    for (u32 index = 0; index < count; index++) {
        u32 other = ptx_random(index + 1);
        numbers[index] = numbers[other];
        numbers[other] = index;
    }
}

static u32 threads_expected(Block *block, u32 barrier) { return block->expected[barrier] ?: LANES * block->live_warps; }

static void open_if_full(Block *block, u32 barrier) {
    if (!block->arrived[barrier] || block->arrived[barrier] < threads_expected(block, barrier)) return;
    block->arrived[barrier] = 0;
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
        if (warp->has_arrived && warp->barrier == barrier) {
            warp->barred = warp->has_arrived = 0;
            warp->ayes = block->ayes[barrier], warp->noes = block->noes[barrier];
        }
    block->ayes[barrier] = block->noes[barrier] = 0;
}

static void expect_at_barrier(Block *block, u32 barrier, u32 threads) {
    if (barrier >= BARRIERS || threads % LANES) ptx_fault("there is no barrier %u of %u threads", barrier, threads);
    u32 all = LANES * block->warp_count, own = threads ?: all, others = block->expected[barrier] ?: all;
    if (block->arrived[barrier] && own != others) ptx_fault("barrier %u is met for %u threads, and by other warps for %u", barrier, own, others);
    block->expected[barrier] = threads;
}

// A warp counts as 32 threads, however many of them are left.
void ptx_arrive_at_barrier(Warp *warp, u32 barrier, u32 threads) {
    expect_at_barrier(warp->block, barrier, threads);
    warp->block->arrived[barrier] += LANES;
    ptx.progress++;
    open_if_full(warp->block, barrier);
}

void ptx_wait_at_barrier(Warp *warp, u32 barrier, u32 threads) {
    expect_at_barrier(warp->block, barrier, threads);
    if (warp->barred && warp->barrier != barrier) ptx_unknown("lanes of one warp that wait at different barriers,");
    warp->barrier = barrier;
}

static void arrive_if_all_are_barred(Warp *warp) {
    if (!warp->alive || warp->barred != warp->alive) return;
    warp->has_arrived = 1;
    ptx_arrive_at_barrier(warp, warp->barrier, warp->block->expected[warp->barrier]);
}

static void retire(Warp *warp, u32 lanes) {
    warp->alive &= ~lanes;
    warp->parked = 0;
    ptx.progress++;
    arrive_if_all_are_barred(warp);
    if (warp->alive) return;
    warp->block->live_warps--;
    for (u32 barrier = 0; barrier < BARRIERS; barrier++) open_if_full(warp->block, barrier);
}

INLINE u32 lanes_with(const u32 *values, u32 value) {
    u32 lanes = 0;
    for (u32 lane = 0; lane < LANES; lane++) lanes |= (u32)(values[lane] == value) << lane;
    return lanes;
}

INLINE u32 earliest(Warp *warp, u32 lanes) {
    u32 least = ~0u;
    for (u32 lane = 0; lane < LANES; lane++) least = op_min(least, warp->next[lane] | ((lanes >> lane & 1) - 1));
    return least;
}

INLINE void send(Warp *warp, u32 lanes, u32 instruction) {
    for (u32 lane = 0; lane < LANES; lane++) warp->next[lane] = lanes >> lane & 1 ? instruction : warp->next[lane];
}

INLINE void count_instruction(Warp *warp, const Instruction *it, u32 lanes) {
    if (it->role == UNCOUNTED) return;
    warp->counts.warp_instructions++, warp->counts.lane_instructions += __builtin_popcount(lanes);
    if (it->role != COMPUTES) ptx_count_accesses(it->role);
}

// A wait for global memory may hand its result round the block. One for shared memory with effects would be a pipeline.
static void run_poll(Warp *warp, const Instruction *it, const s64 *operands, u32 lanes) {
    Poll *earlier = &warp->poll;
    Counts before = warp->counts;
    u64 progress = ptx.progress;
    it->run(warp, operands, lanes);
    int is_global = warp->polled_address - (u64)warp->block->shared >= ptx.launch.shared_bytes;
    int repeats = earlier->is_futile && earlier->instruction == ptx.instruction && earlier->address == warp->polled_address &&
                  (is_global || earlier->effects == warp->effects);
    if (ptx.launch.counts) count_instruction(warp, it, lanes), ptx_count_poll(warp, before, repeats);
    earlier->instruction = ptx.instruction, earlier->address = warp->polled_address;
    earlier->is_futile = progress == ptx.progress, earlier->effects = warp->effects;
    warp->block->yields |= repeats && is_global && earlier->is_futile;
    warp->block->waits_at = repeats && is_global ? ptx.instruction + 1 : 0;
}

// In Triton one thread polls, and the other warps go round its loop with a false predicate.
static void pass_poll(Warp *warp, const Instruction *it) {
    Counts before = warp->counts;
    count_instruction(warp, it, 0);
    ptx_count_poll(warp, before, warp->poll.instruction == ptx.instruction && warp->block->waits_at == ptx.instruction + 1);
    warp->poll.instruction = ptx.instruction, warp->poll.is_futile = 0;
}

// The lanes that are furthest behind run together, until they part or catch up with others.
INLINE void run_lanes(Warp *warp, int is_counted) {
    u32 polled = 0, resting = 0;
    ptx.warp = warp;
    for (u32 ready; (ready = warp->alive & ~warp->parked & ~warp->barred & ~resting);) {
        u32 at = earliest(warp, ready), group = lanes_with(warp->next, at) & ready, stop = earliest(warp, ready & ~group);
        for (; at < stop; at++) {
            const Instruction *it = ptx.launch.code + (ptx.instruction = at);
            const s64 *operands = ptx.launch.operands + it->operands;
            u32 lanes = group, leaving = 0;
            if (it->guard >= 0 && !(lanes &= lanes_with((u32 *)(warp->registers + it->guard), !it->guard_is_negated))) {
                if (is_counted && it->kind == POLL) pass_poll(warp, it);
                else if (is_counted) count_instruction(warp, it, 0);
                continue;
            }
            ptx.launch.executed[at] = 1;
            switch (it->kind) {
            case STORE:
                if (warp->block->pauses) start_wave(), ptx.warp = warp, ptx.instruction = at;
            case EFFECT:
                ptx.progress++, warp->effects++;
            case PURE:
                it->run(warp, operands, lanes);
                if (is_counted) count_instruction(warp, it, lanes);
                continue;
            case POLL:
                if (polled & lanes) {
                    resting |= leaving = lanes;
                    break;
                }
                polled |= lanes;
                run_poll(warp, it, operands, lanes);
                continue;
            case COLLECTIVE: {
                u32 members = it->target < 0 ? it->target : ((u32 *)(warp->registers + it->target))[__builtin_ctz(lanes)];
                u32 present = lanes | (warp->parked ? warp->parked & lanes_with(warp->next, at) : 0);
                if (members & warp->alive & ~present) {
                    warp->parked |= leaving = lanes;
                    break;
                }
                if (present & ~members) ptx_unknown("lanes that name different members,");
                warp->parked &= ~present, group |= present;
                it->run(warp, operands, present);
                if (warp->waits_for_warpgroup) {
                    resting |= leaving = present;
                    break;
                }
                if (is_counted) count_instruction(warp, it, present);
                continue;
            }
            case BARRIER:
                it->run(warp, operands, lanes);
                if (is_counted) count_instruction(warp, it, lanes);
                warp->barred |= lanes, warp->effects++;
                arrive_if_all_are_barred(warp);
                // The last warp to arrive must not always be the first to go on.
                resting |= lanes;
                break;
            case BRANCH:
                if (is_counted) count_instruction(warp, it, lanes);
                if (lanes == group) {
                    at = it->target - 1;
                    continue;
                }
                send(warp, lanes, it->target), group &= ~lanes;
                break;
            case EXIT:
                if (is_counted) count_instruction(warp, it, lanes);
                retire(warp, lanes), group &= ~lanes;
            }
            send(warp, leaving, at), group &= ~leaving;
            stop = 0;
        }
        send(warp, group, at);
    }
}

// The compiler makes two copies, so that a launch which is not counted pays nothing here.
static void run_warp(Warp *warp) { ptx.launch.counts ? run_lanes(warp, 1) : run_lanes(warp, 0); }

static Block *new_block(u32 number) {
    const Launch *launch = &ptx.launch;
    u64 warps = (launch->threads + LANES - 1) / LANES, warp_bytes = launch->register_bytes + LANES * launch->local_bytes;
    u64 head = (sizeof(Block) + 1023) & ~1023ul, shared = (launch->shared_bytes + 1023) & ~1023ul;
    u64 write_bytes = shared / 16 * sizeof(Write), writes = head + shared + warps * warp_bytes;
    Block *block = spare ?: aligned_alloc(1024, (writes + write_bytes + 1023) & ~1023ul);
    // No epoch comes twice in a launch, so what an earlier block wrote need not be cleared.
    if (!spare) memset((char *)block + writes, 0, write_bytes);
    else spare = spare->next_spare;
    *block = (Block){
        .shared = memset((char *)block + head, GARBAGE, shared),
        .writes = (Write *)((char *)block + writes),
        .epoch = ++ptx.epochs,
        .warp_count = warps,
        .live_warps = warps,
        // A block that pauses loses the updates of others, and one that does not overwrites what they have yet to read.
        .pauses = !launch->counts && ptx_random(2),
    };
    block->multiprocessor = number % launch->multiprocessors;
    FOR(axis, 3) block->place[axis] = number % launch->grid[axis], number /= launch->grid[axis];
    for (u32 index = 0; index < warps; index++) {
        char *registers = memset(block->shared + shared + index * warp_bytes, GARBAGE, warp_bytes);
        memcpy(registers, (char *)launch->special_registers + index * launch->special_bytes, launch->special_bytes);
        FOR(axis, 3) FOR(lane, LANES)((u32 *)registers)[LANES * axis + lane] = block->place[axis];
        block->warps[index] = (Warp){
            .registers = registers,
            .local = registers + launch->register_bytes,
            .block = block,
            .index = index,
            .alive = low_bits(op_min(launch->threads - LANES * index, LANES)),
        };
    }
    return block;
}

static void drop_block(u32 index) {
    Block *block = live[index];
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++) {
        free(warp->pending);
        if (ptx.launch.counts) FOR(field, COUNTS) ptx.launch.counts->all[field] += warp->counts.all[field];
    }
    free(block->tensor_memory);
    block->next_spare = spare, spare = block, live[index] = live[--live_count];
}

static void run_block(u32 index) {
    Block *block = live[index];
    block->yields = 0;
    for (u32 round = 0, turns[LANES]; block->live_warps && !block->yields && round < ROUNDS_A_TURN; round++) {
        u64 before = ptx.progress;
        shuffle(turns, block->warp_count);
        for (u32 turn = 0; turn < block->warp_count; turn++) run_warp(block->warps + turns[turn]);
        if (before == ptx.progress && !ptx_finish_awaited(block)) return;
    }
    if (block->live_warps) return;
    for (u32 warp = 0; warp < block->warp_count; warp++) ptx_finish_all(block->warps + warp);
    if (block->allocated) ptx_fault("the block ended without freeing its tensor memory");
    drop_block(index);
}

static void describe_waiting(Warp *warp) {
    Block *block = warp->block;
    u32 spinning = warp->alive & ~warp->barred & ~warp->parked;
    ptx.warp = warp, ptx.instruction = earliest(warp, warp->alive);
    if (warp->parked == warp->alive) ptx_unknown("lanes of one warp that meet at different instructions,");
    SAY("\n  warp %u of block (%u, %u, %u) waits for ", warp->index, block->place[0], block->place[1], block->place[2]);
    if (warp->waits_for_warpgroup)
        SAY("the other warps of its warpgroup");
    else if (spinning && warp->awaited_mbarrier)
        SAY("the mbarrier at offset %u of shared memory", warp->awaited_mbarrier - FIRST_SHARED);
    else if (spinning)
        SAY("a change at <a %lx>", warp->polled_address);
    else if (warp->parked)
        SAY("its own lanes %#x, which wait at barrier %u", warp->barred, warp->barrier);
    else
        SAY("barrier %u, which %u of %u threads have reached", warp->barrier, block->arrived[warp->barrier],
            threads_expected(block, warp->barrier));
    SAY(", at <i %u>", earliest(warp, spinning ?: warp->parked ?: warp->barred) - (!spinning && !warp->parked));
}

// While memory stands still, threads that come back to an earlier state will do so for ever. That state is taken anew
// after 1, 2, 4 and so on idle rounds, which finds a circle of any length.
static int are_in_a_circle(u32 idle) {
    static u64 earlier;
    u64 state = 0;
    for (Block **block = live; block < live + live_count; block++)
        for (Warp *warp = (*block)->warps; warp < (*block)->warps + (*block)->warp_count; warp++) {
            for (u32 word = 0; word < ptx.launch.register_bytes / 4; word++) state = hashed(state, ((u32 *)warp->registers)[word]);
            FOR(lane, LANES) state = hashed(state, warp->next[lane]);
        }
    int is_same = idle > 1 && state == earlier;
    if (!(idle & (idle - 1))) earlier = state;
    return is_same;
}

// A loop around an mbarrier may count its tries or read the clock, as libcu++'s does, and then no state comes back.
static int wait_only_for_barriers(void) {
    for (Block **block = live; block < live + live_count; block++)
        for (Warp *warp = (*block)->warps; warp < (*block)->warps + (*block)->warp_count; warp++)
            if (warp->alive & ~warp->barred & ~warp->parked && !warp->awaited_mbarrier) return 0;
    return 1;
}

static int are_stuck(u32 idle) { return idle && (are_in_a_circle(idle) || (idle > MOST_TRIES && wait_only_for_barriers())); }

static void start_wave(void) {
    while (started < wave_end) {
        live[live_count++] = new_block(order[started++]);
        run_block(live_count - 1);
    }
}

static void run_blocks(u32 count) {
    started = 0;
    for (u32 idle = 0; (started < count || live_count) && !are_stuck(idle);) {
        u64 before = ptx.progress + started;
        wave_end = op_min(started + WAVE, count);
        start_wave();
        for (u32 index = live_count; index--;) run_block(index);
        idle = before == ptx.progress + started ? idle + 1 : 0;
    }
    if (!live_count) return;
    SAY("deadlock, with %u of %u blocks unfinished", live_count, count);
    for (u32 index = 0; index < op_min(live_count, SHOWN_BLOCKS); index++)
        for (Warp *warp = live[index]->warps; warp < live[index]->warps + live[index]->warp_count; warp++)
            if (warp->alive) describe_waiting(warp);
    longjmp(ending, FAULT);
}

enum Status ptx_launch(const Launch *launch) {
    u32 count = launch->grid[0] * launch->grid[1] * launch->grid[2];
    // No access fits in this first span.
    ptx = (struct Machine){.launch = *launch, .recent_tensor = {~0ull, 1024}, .random = launch->seed};
    ptx_message[0] = 0;
    live = malloc(count * sizeof *live);
    shuffle(order = calloc(count, sizeof *order), count);
    enum Status status = setjmp(ending);
    if (status == DONE) run_blocks(count);
    while (live_count) drop_block(0);
    ptx_drop_transfers();
    free(live), free(order);
    for (Block *block; (block = spare); free(block)) spare = block->next_spare;
    return status;
}
