// A bf16 MoE layer. One warp computes one number, and a slot is one choice of one token.
#include <cuda_bf16.h>

#include <cstdint>

using bf16 = __nv_bfloat16;
constexpr int WARPS = 4;

__device__ float dot(const bf16 *left, const bf16 *right, int length) {
    float sum = 0;
    for (int k = threadIdx.x; k < length; k += warpSize) sum += __bfloat162float(left[k]) * __bfloat162float(right[k]);
    for (int distance = warpSize / 2; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
}

__global__ void gate_and_up(const bf16 *x, const bf16 *w13, const int64_t *ids, bf16 *activation, int top_k, int hidden, int width) {
    int64_t slot = blockIdx.x, column = blockIdx.y * WARPS + threadIdx.y;
    if (column >= width) return;
    const bf16 *token = x + slot / top_k * hidden, *expert = w13 + ids[slot] * 2 * width * hidden;
    float gate = dot(token, expert + column * hidden, hidden);
    float up = dot(token, expert + (width + column) * hidden, hidden);
    if (threadIdx.x == 0) activation[slot * width + column] = __float2bfloat16(gate / (1 + expf(-gate)) * up);
}

__global__ void down(const bf16 *activation, const bf16 *w2, const float *weights, const int64_t *ids, bf16 *out, int top_k, int hidden, int width) {
    int64_t token = blockIdx.x, column = blockIdx.y * WARPS + threadIdx.y;
    if (column >= hidden) return;
    float sum = 0;
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; slot++)
        sum += weights[slot] * dot(activation + slot * width, w2 + (ids[slot] * hidden + column) * width, width);
    if (threadIdx.x == 0) out[token * hidden + column] = __float2bfloat16(sum);
}

extern "C" cudaError_t fused_moe(const bf16 *x, const bf16 *w13, const bf16 *w2, const float *weights, const int64_t *ids, bf16 *out,
                                 int tokens, int top_k, int hidden, int width, cudaStream_t stream) {
    if (tokens == 0) return cudaSuccess;
    bf16 *activation;
    if (cudaError_t error = cudaMallocAsync(&activation, sizeof(bf16) * tokens * top_k * width, stream)) return error;
    dim3 block(32, WARPS);
    gate_and_up<<<dim3(tokens * top_k, (width + WARPS - 1) / WARPS), block, 0, stream>>>(x, w13, ids, activation, top_k, hidden, width);
    down<<<dim3(tokens, (hidden + WARPS - 1) / WARPS), block, 0, stream>>>(activation, w2, weights, ids, out, top_k, hidden, width);
    cudaFreeAsync(activation, stream);
    return cudaGetLastError();
}
