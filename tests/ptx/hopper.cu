// Barriers, bulk copies and printf, through NVIDIA's own wrappers where it has them.
#include <cstdio>
#include <cuda/barrier>

#pragma nv_diag_suppress static_var_with_dynamic_init
#define KERNEL extern "C" __global__ void

// One half of the block fetches with a bulk copy, and the other with cp.async. All is then added to `out`.
KERNEL bulk(const int4 *in, int *out) {
    __shared__ int4 buffer[64];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (threadIdx.x == 0) init(&barrier, 64);
    __syncthreads();
    unsigned start = __cvta_generic_to_shared(buffer), signal = __cvta_generic_to_shared(&barrier);
    if (threadIdx.x == 0) cuda::memcpy_async(buffer, in, cuda::aligned_size_t<16>(512), barrier);
    if (threadIdx.x >= 32) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(start + 16 * threadIdx.x), "l"(in + threadIdx.x) : "memory");
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(signal) : "memory");
    }
    barrier.arrive_and_wait();
    if (threadIdx.x == 0)
        asm volatile("fence.proxy.async; cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 1024;"
                     "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(out), "r"(start) : "memory");
}

KERNEL votes(const int *in, int *out) {
    int value = in[threadIdx.x];
    int count = __syncthreads_count(value), all = __syncthreads_and(value), any = __syncthreads_or(value);
    out[threadIdx.x] = count + 1000 * !!all + 10000 * !!any;
}

KERNEL halved(const float *in, double *out) { out[threadIdx.x] = in[threadIdx.x] * 0.1 + 0.5; }

KERNEL say(const int *in) { printf("%s %3d%% %.2f %lld %c\n", "lane", in[threadIdx.x], 0.25f * in[0], -1ll << 40, 'x'); }

KERNEL half_a_warp(int *out) {
    __shared__ uint4 rows[8];
    if (threadIdx.x >= 16) return;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(*out) : "r"((unsigned)__cvta_generic_to_shared(rows)));
}
