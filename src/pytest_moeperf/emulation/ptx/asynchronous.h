// What instructions may call of asynchronous.c.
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
void ptx_move_tile(Warp *, u32 lane, u64 map, const s32 *place, u32 rank, u32 shared, u32 mbarrier);

// A swizzle of so many bits trades the 16-byte pieces of a row, by the number of the 128-byte line that they are in.
INLINE u32 swizzled(u32 address, u32 bits) { return address ^ (address >> 7 & low_bits(bits)) << 4; }

// The tensor cores and TMA reach shared memory through the async proxy. This is called when such a read is issued.
INLINE void ptx_check_async_read(Warp *warp, u32 address, u32 size) { in_shared(warp, 0, address, size); }
