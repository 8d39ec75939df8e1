// Stores 64 numbers through a tensor map, clears their buffer, and copies what the target holds by then to `seen`.
extern "C" __global__ void store(const int *mistake, const void *map, short *out, short *seen) {
    __shared__ __align__(128) short buffer[64];
    buffer[threadIdx.x] = threadIdx.x;
    if (*mistake == 4) asm volatile("fence.proxy.async.global;" ::: "memory");
    else if (*mistake != 3) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    if (*mistake == 5) ((volatile short *)buffer)[threadIdx.x] = threadIdx.x;
    if (*mistake != 1) __syncthreads();
    if (threadIdx.x == 0) {
        unsigned from = __cvta_generic_to_shared(buffer);
        asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%2}], [%1];" ::"l"(map), "r"(from), "r"(0) : "memory");
        asm volatile("cp.async.bulk.commit_group;");
    }
    __syncthreads();
    if (*mistake != 2) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncthreads();
    ((volatile short *)buffer)[threadIdx.x] = 0;
    if (*mistake != 6) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncthreads();
    seen[threadIdx.x] = ((volatile short *)out)[threadIdx.x];
}
