// Small kernels whose right results numpy knows. Those that take a `mistake` make the one with that number.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <cassert>

#define KERNEL extern "C" __global__ void

__device__ unsigned shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// A is 16 rows of 32 bytes, and B is 8 such rows. With `b_is_across`, B is 16 rows of 8 halves instead.
#define PRODUCT(name, shape_and_types, b_is_across)                                                                    \
    KERNEL name(const uint4 *a, const uint4 *b, float *c) {                                                            \
        __shared__ uint4 left[32], right[16];                                                                          \
        unsigned lane = threadIdx.x, x[4], y[2];                                                                       \
        left[lane] = a[lane], right[lane % 16] = b[lane % 16];                                                         \
        __syncwarp();                                                                                                  \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"                                \
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                                                  \
                     : "r"(shared_address(left + lane % 16 * 2 + lane / 16)) : "memory");                              \
        if (b_is_across)                                                                                               \
            asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"                              \
                         : "=r"(y[0]), "=r"(y[1]) : "r"(shared_address(right + lane % 16)) : "memory");                \
        else                                                                                                           \
            asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"                                    \
                         : "=r"(y[0]), "=r"(y[1]) : "r"(shared_address(right + lane % 8 * 2 + lane / 8 % 2)) : "memory"); \
        float *upper = c + lane / 4 * 8 + lane % 4 * 2, *lower = upper + 64;                                           \
        asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                           \
            : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));                                       \
    }
PRODUCT(product_float16, "m16n8k16.row.col.f32.f16.f16.f32", false)
PRODUCT(product_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32", true)
PRODUCT(product_float8_e4m3fn, "m16n8k32.row.col.f32.e4m3.e4m3.f32", false)

KERNEL totals(const int *values, int *counts, float *sum, __half2 *halves) {
    __shared__ int own[8];
    int value = values[blockIdx.x * blockDim.x + threadIdx.x];
    if (threadIdx.x < 8) own[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(own + value, 1), atomicAdd(sum, value), atomicAdd(halves, __floats2half2_rn(1, value % 2));
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(counts + threadIdx.x, own[threadIdx.x]);
}

// Reverses 128 numbers, twice over, through one buffer.
KERNEL reverse(const int *mistake, const int *in, int *out) {
    __shared__ int buffer[128];
    for (int round = 0; round < 2; round++) {
        __pipeline_memcpy_async(buffer + threadIdx.x, in + 128 * round + threadIdx.x, 4);
        __pipeline_commit();
        if (*mistake == 1) __pipeline_wait_prior(1);
        else __pipeline_wait_prior(0);
        if (*mistake != 2) __syncthreads();
        out[128 * round + threadIdx.x] = buffer[127 - threadIdx.x];
        if (*mistake != 3) __syncthreads();
    }
}

// Each block waits for the one before it, and appends its number.
KERNEL relay(const int *mistake, int *turn, int *order) {
    if (threadIdx.x == 0 && *mistake != 1)
        while (*(volatile int *)turn != blockIdx.x + (*mistake == 2)) {}
    __syncthreads();
    if (threadIdx.x == 32) order[atomicAdd(turn, 1)] = blockIdx.x;
}

// It reads one unchanged number over and over, as a thread that waits would, but it ends.
KERNEL __launch_bounds__(32) patient(const int *count, int *out) {
    int total = 0;
    for (int read = 0; read < *count; read++) total += *(volatile const int *)count;
    *out = total;
}

extern "C" __device__ __noinline__ int elsewhere(int value) { return 3 * value; }

KERNEL stray(const int *mistake, int *numbers, int *out) {
    __shared__ int buffer[32];
    buffer[threadIdx.x / 2] = 7;
    __syncthreads();
    if (*mistake == 1) *out = numbers[threadIdx.x + 1];
    if (*mistake == 2) numbers[(int)threadIdx.x - 1] = 0;
    if (*mistake == 3) *out = buffer[threadIdx.x + *mistake];
    if (*mistake == 4) *out = *(volatile long long *)(numbers + *mistake - 3);
    if (*mistake == 5) asm volatile("bar.sync 1, 64;");
    if (*mistake == 6) assert(numbers[0] == 12345);
    if (*mistake == 7) asm volatile("sad.s32 %0, %0, 1, 2;" : "+r"(*out));
    if (*mistake == 8) asm volatile("mov.u32 %0, %pm0;" : "=r"(*out));
    if (*mistake == 9) asm volatile("div.rz.f32 %0, %0, %0;" : "+f"(*(float *)out));
    if (*mistake == 10) *out = elsewhere(*mistake);
    if (*mistake == 11) asm volatile("ld.b32 %0, [%1 + (1 << 2)];" : "=r"(*out) : "l"(numbers));
    if (*mistake == 12) asm volatile("bar.arrive 1, 96; bar.sync 1, 64;");
    if (*mistake == 13) asm volatile("{ .reg .b32 unwritten; mov.b32 %0, unwritten; }" : "=r"(*out));
    if (*mistake == 14 && threadIdx.x < 16) *out = __shfl_sync(0xffff, threadIdx.x, 20);
    if (*mistake == 0) *out = buffer[16 + *mistake];
}
