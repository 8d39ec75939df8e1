// The state of a launch, and what the generated code of an instruction may call.
#pragma once
#include "numbers.h"

enum { LANES = 32, BARRIERS = 16, SECTOR = 32, ADDRESS_BITS = 56 };
// A GPU keeps the start of shared memory for itself.
enum { FIRST_SHARED = 1024 };
// These bytes are a NaN in every float type that has one, and -1 as an index.
enum { GARBAGE = 0xff };

typedef struct Warp Warp;
typedef struct Block Block;

// instructions/entry.py has the same kinds and roles. program.py fills in an Instruction, and kernel.py a Launch.
enum Kind { PURE, EFFECT, POLL, COLLECTIVE, BARRIER, BRANCH, EXIT, STORE };
enum CountedAs { COMPUTES = 0, READS = 1, WRITES = 2, UNCOUNTED = 4 };
typedef struct {
    void (*run)(Warp *, const s64 *operands, u32 lanes);
    s64 kind, role, guard, guard_is_negated, operands;
    s64 target;  // For a collective, this is the register that holds its members, or else the members less 2^32.
} Instruction;

// kernel.py reads these in this order.
enum { COUNTS = 8 };
typedef union {
    struct { u64 warp_instructions, lane_instructions, tensor_flops, global_loads, bytes_read, bytes_written, sectors_read, sectors_written; };
    u64 all[COUNTS];
} Counts;

// A warp's latest poll. One that is futile has changed nothing, and has not passed an mbarrier.
typedef struct { u32 instruction, is_futile; u64 address, effects; Counts before, after; } Poll;

typedef struct { u64 start, end; } Span;
typedef struct {
    const Instruction *code;
    const s64 *operands;
    const u32 *special_registers;
    char *parameters;
    const Span *tensors;
    u8 *executed;  // This has a flag for each instruction.
    Counts *counts;  // If this is given, it is added to, and blocks and warps run in the order of their numbers.
    u64 tensor_count, special_bytes, register_bytes, local_bytes, shared_bytes, parameter_bytes, multiprocessors;
    u64 grid[3], threads, seed;
} Launch;

// Work that an instruction has started, and that is put off until something waits for it.
enum Queue { COPIES, WGMMA, TENSOR_LOADS, TENSOR_STORES, BULK_READS, BULK_STORES, BULK_LOADS, TENSOR_CORE };
typedef struct Pending {
    void (*finish)(Warp *, const u64 *arguments);
    u32 queue, lane, group, mbarrier, instruction;
    u64 arguments[7];
} Pending;

struct Warp {
    char *registers, *local;
    Block *block;
    u32 wgmma_fences, waited[TENSOR_LOADS + 1];  // These count fences, and the groups of a queue that have ended.
    u32 waits_for_warpgroup;                     // A collective sets this to be run again later.
    u32 index, next[LANES];
    u32 alive, parked, barred;  // These are sets of lanes. Parked ones wait for others of the warp.
    u32 barrier, has_arrived;
    u32 ayes, noes;  // These are the votes of all threads at the last barrier that it passed.
    u8 carry[LANES];
    u32 awaited_mbarrier;
    u64 polled_address;
    Poll poll;
    Counts counts;
    u64 effects;  // This counts its stores, barriers and the like.
    Pending *pending;
    u32 pending_count, pending_room, committed[BULK_STORES + 1][LANES];
};

// The last ordinary write to 16 bytes of shared memory. Each `fence.proxy.async` starts a new epoch for its block.
typedef struct { u32 epoch, instruction; } Write;

struct Block {
    char *shared;
    Write *writes;
    u32 epoch;
    u32 *tensor_memory, allocated;  // Each bit of `allocated` stands for 32 columns.
    u32 place[3], multiprocessor, warp_count, live_warps, arrived[BARRIERS], expected[BARRIERS], ayes[BARRIERS], noes[BARRIERS];
    u32 pauses;  // It stops before its first store to global memory, while the rest of its wave runs.
    u32 yields;    // It is waiting for a change in global memory, which another block may have to make.
    u32 waits_at;  // If its latest poll repeated a futile one, this is the instruction after it.
    u64 clock;
    Block *next_spare;
    Warp warps[LANES];
};

extern struct Machine {
    Launch launch;
    Span recent_tensor;
    Warp *warp;
    u32 instruction, epochs;
    u64 progress, random;
    u64 accesses[LANES];  // These are the lanes' addresses in global memory, each below its size, until they are counted.
    u64 last_transfer;    // This is a hash of TMA's latest transfer, and of when it was issued.
} ptx;

#define FOR_LANES(lane, lanes) for (u32 rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)
#define FOR(index, count) UNROLLED for (int index = 0; index < (count); index++)

// Both end the launch. In a message, kernel.py replaces <a HEX> by a place in a tensor, and <i N> by an instruction.
#define ENDS __attribute__((noreturn, format(printf, 1, 2)))
void ptx_fault(const char *message, ...) ENDS;
void ptx_unknown(const char *message, ...) ENDS;

void ptx_find_tensor(u64 address, u32 size);
void ptx_arrive_at_barrier(Warp *, u32 barrier, u32 threads);
void ptx_wait_at_barrier(Warp *, u32 barrier, u32 threads);
u32 ptx_random(u32 below);
u32 ptx_print(Warp *, u32 lane, u64 format, u64 values);
void ptx_fail_assertion(Warp *, u32 lane, u64 message);
void ptx_count_accesses(enum CountedAs);
void ptx_count_poll(Warp *, Counts before, int repeats);

// This is a step of the hash FNV-1a.
INLINE u64 hashed(u64 hash, u32 value) { return (hash ^ value) * 0x100000001b3; }

INLINE void *aligned(char *base, u64 address, u32 size) {
    if (address & (size - 1)) ptx_fault("an access of %u bytes is not aligned to its size", size);
    return base + address;
}
INLINE void *tensor_bytes(u64 address, u32 size) {
    if (address < ptx.recent_tensor.start || address > ptx.recent_tensor.end - size) ptx_find_tensor(address, size);
    return (void *)address;
}
// One store is cheaper than asking whether the launch is counted.
INLINE void note_access(u32 lane, u64 address, u32 size) { ptx.accesses[lane] = address | (u64)size << ADDRESS_BITS; }
INLINE void *in_const(Warp *warp, u32 lane, u64 address, u32 size) {
    return aligned(0, (u64)tensor_bytes(address, size), size);
}
INLINE void *in_global(Warp *warp, u32 lane, u64 address, u32 size) {
    note_access(lane, address, size);
    return in_const(warp, lane, address, size);
}
INLINE void *in_shared(Warp *warp, u32 lane, u32 address, u32 size) {
    if (address < FIRST_SHARED || (u64)address + size > ptx.launch.shared_bytes)
        ptx_fault("an access of %u bytes is at offset %d of shared memory, of which the block has %d bytes", size,
                  (int)address - FIRST_SHARED, (int)ptx.launch.shared_bytes - FIRST_SHARED);
    return aligned(warp->block->shared, address, size);
}
INLINE char *start_of_local(Warp *warp, u32 lane) { return warp->local + lane * ptx.launch.local_bytes; }
INLINE char *start_of_shared(Warp *warp, u32 lane) { return warp->block->shared; }
INLINE char *start_of_param(Warp *warp, u32 lane) { return ptx.launch.parameters; }
INLINE char *start_of_global(Warp *warp, u32 lane) { return 0; }
#define start_of_const start_of_global
INLINE void *in_local(Warp *warp, u32 lane, u64 address, u32 size) {
    if ((u128)address + size > ptx.launch.local_bytes) ptx_fault("an access is outside the thread's local arrays");
    return aligned(start_of_local(warp, lane), address, size);
}
INLINE void *in_param(Warp *warp, u32 lane, u64 address, u32 size) {
    if ((u128)address + size > ptx.launch.parameter_bytes) ptx_fault("an access is outside the kernel's parameters");
    return ptx.launch.parameters + address;
}
// An instruction that names no space takes a generic address, which is the host's own.
INLINE void *in_(Warp *warp, u32 lane, u64 address, u32 size) {
    u64 shared = address - (u64)start_of_shared(warp, lane), local = address - (u64)start_of_local(warp, lane);
    u64 parameter = address - (u64)start_of_param(warp, lane);
    if (shared < ptx.launch.shared_bytes) return in_shared(warp, lane, shared, size);
    if (local < ptx.launch.local_bytes) return in_local(warp, lane, local, size);
    if (parameter < ptx.launch.parameter_bytes) return in_param(warp, lane, parameter, size);
    return in_global(warp, lane, address, size);
}

// This is for what lies at a generic address and is no traffic: a tensor map, or the arguments of `printf`.
INLINE void *uncounted(Warp *warp, u32 lane, u64 address, u32 size) {
    void *bytes = in_(warp, lane, address, size);
    ptx.accesses[lane] = 0;
    return bytes;
}

// Takes the host's address of an ordinary write in any space, and returns it.
INLINE void *note_write(Warp *warp, void *address) {
    u64 offset = (char *)address - warp->block->shared;
    if (offset < ptx.launch.shared_bytes) warp->block->writes[offset / 16] = (Write){warp->block->epoch, ptx.instruction};
    return address;
}
