// The registers of `wgmma` and `tcgen05.ld` get their values at once, and these checks find an access that is too early.
#include "matrix.h"

static RegisterState *state_of(Warp *warp, s64 offset) { return (RegisterState *)(warp->registers + offset) - 1; }

static enum Queue queue_of(enum Role role) { return role == LOADED ? TENSOR_LOADS : WGMMA; }

static int is_in_flight(Warp *warp, const RegisterState *state) {
    return state->role <= LOADED && state->group >= warp->waited[queue_of(state->role)];
}

static void refuse_access(const RegisterState *state, const char *access) {
    ptx_fault("%s of <i %u> is %s before a `wgmma.wait_group` has waited for it",
              state->role == ACCUMULATOR ? "an accumulator" : "a register with matrix A", state->instruction, access);
}

// Compilers move plain instructions across a fence, and ptxas puts them in order again. So any fence since the
// register's last `wgmma` will do.
static void check_fence(Warp *warp, RegisterState *state) {
    if (!warp->wgmma_fences) ptx_fault("the warp's first `wgmma.mma_async` has no `wgmma.fence` before it");
    if (state->was_accessed && state->fences == warp->wgmma_fences)
        ptx_fault("there is no `wgmma.fence` between an access to a register and its use by `wgmma.mma_async`");
}

void ptx_hold_registers(Warp *warp, Registers registers, enum Role role) {
    for (u32 index = 0; index < registers.count; index++) {
        RegisterState *state = state_of(warp, registers.offsets[index]);
        if (role == FRAGMENT_OF_A && state->role == ACCUMULATOR && is_in_flight(warp, state)) refuse_access(state, "read");
        if (role != LOADED) check_fence(warp, state);
    }
    RegisterState held = {role, warp->committed[queue_of(role)][0], ptx.instruction, .fences = warp->wgmma_fences};
    for (u32 index = 0; index < registers.count; index++) *state_of(warp, registers.offsets[index]) = held;
}

// Each load is a group of its own.
void ptx_wait_for_loads(Warp *warp, u32 count) {
    ptx_wait_for_groups(warp, 1, TENSOR_LOADS, warp->committed[TENSOR_LOADS][0] - count);
    warp->waited[TENSOR_LOADS] = count;
}

// The manual says that using a result of `tcgen05.ld` waits for that load, as it does for any other.
void ptx_check_read(Warp *warp, s64 offset) {
    RegisterState *state = state_of(warp, offset);
    if (state->role == FRAGMENT_OF_A) return;
    state->was_accessed = 1;
    if (!is_in_flight(warp, state)) return;
    if (state->role == ACCUMULATOR) refuse_access(state, "read");
    ptx_wait_for_loads(warp, state->group + 1);
}

void ptx_check_write(Warp *warp, s64 offset) {
    RegisterState *state = state_of(warp, offset);
    if (state->role != LOADED && is_in_flight(warp, state) && !state->is_copy) refuse_access(state, "written");
    state->role = ~0u, state->was_accessed = 1;
}

// ptxas gives both sides of a move one register, so the copy is as much in flight as its source.
void ptx_check_move(Warp *warp, s64 to, Registers from) {
    for (u32 index = 0; index < from.count; index++) {
        RegisterState source = *state_of(warp, from.offsets[index]);
        if (source.role == FRAGMENT_OF_A || !is_in_flight(warp, &source)) continue;
        source.is_copy = 1;
        *state_of(warp, to) = source;
        return;
    }
    ptx_check_write(warp, to);
}
