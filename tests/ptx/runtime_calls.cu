// Host code that makes the usual calls of the CUDA runtime. Each function writes its answer to `out`, on the GPU.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdlib>

#define CHECK(call) if ((call) != 0) abort()

__constant__ int factor = 7;
__device__ int passed_on;
static int multiprocessors = [] {
    cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, 0), properties.multiProcessorCount;
}();

__global__ void scale(const int *from, int *to) { to[threadIdx.x] = factor * from[threadIdx.x] + ADDED; }
__global__ void keep(int value) { passed_on = value; }
__global__ void give(int *out) { *out = passed_on; }

extern "C" void copies(int *out) {
    int numbers[] = {1, 2, 3}, *scratch;
    cudaStream_t stream;
    cudaEvent_t done;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaEventCreate(&done));
    CHECK(cudaMallocAsync(&scratch, 16, stream));
    CHECK(cudaMemsetAsync(scratch, 0, 16, stream));
    CHECK(cudaMemcpyAsync(scratch + 1, numbers, sizeof numbers, cudaMemcpyHostToDevice, stream));
    scale<<<1, 4, 0, stream>>>(scratch, scratch);
    CHECK(cudaEventRecord(done, stream));
    CHECK(cudaEventSynchronize(done));
    CHECK(cudaMemcpy(out, scratch, 16, cudaMemcpyDeviceToDevice));
    CHECK(cudaFree(scratch));
    CHECK(cudaDeviceSynchronize());
}

extern "C" void variables(int *out) {
    int numbers[3], changed = 9, first;
    keep<<<1, 1>>>(5);
    give<<<1, 1>>>(out);
    CHECK(cudaMemcpyFromSymbol(&numbers[0], passed_on, 4));
    CHECK(cudaMemcpyFromSymbol(&first, factor, 4));
    numbers[1] = first, numbers[2] = multiprocessors;
    CHECK(cudaMemcpy(out + 1, numbers, sizeof numbers, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyToSymbol(factor, &changed, 4));
    scale<<<1, 1>>>(out, out);
    CHECK(cudaMemcpyToSymbol(factor, &first, 4));
}

struct Arguments { int *out; int values[4]; };
__global__ void pick(const __grid_constant__ Arguments arguments) { arguments.out[threadIdx.x] = arguments.values[3 - threadIdx.x]; }
extern "C" void grid_constant(int *out) { pick<<<1, 4>>>({out, {1, 2, 3, 4}}); }

extern "C" int tensor_map(int *out, int box_width, char *bytes) {
    PFN_cuTensorMapEncodeTiled_v12000 encode;
    CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode, 12000, cudaEnableDefault));
    cuuint64_t sizes[] = {64, 8}, strides[] = {256};
    cuuint32_t box[] = {(cuuint32_t)box_width, 4}, steps[] = {1, 1};
    CUtensorMap map;
    CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, out, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    memcpy(bytes, &map, sizeof map);
    return status;
}

__shared__ int tile[8192], other_tile[8192];
__global__ void stage(int *out) { tile[*out] = 1, __syncthreads(), *out = tile[threadIdx.x]; }
__global__ void stage_again(int *out) { tile[*out] = 2, __syncthreads(), *out = tile[threadIdx.x]; }
__global__ void other(int *out) { other_tile[*out] = 1, __syncthreads(), *out = other_tile[threadIdx.x]; }
__global__ void other_again(int *out) { other_tile[*out] = 2, __syncthreads(), *out = other_tile[threadIdx.x]; }
extern "C" void full_shared_memory(int *out) { stage<<<1, 1, 16384>>>(out); }

__global__ void many_registers(volatile int *out) {
    int values[96];
#pragma unroll
    for (int place = 0; place < 96; place++) values[place] = *out;
#pragma unroll
    for (int place = 0; place < 96; place++) *out = values[place];
}

extern "C" int mistake(int *out, int which) {
    int numbers[8] = {}, *scratch;
    cudaMalloc(&scratch, 16);
    if (which == 0) scale<<<1, 5>>>(scratch, scratch);
    if (which == 1) cudaMemset(scratch, 0, 17);
    if (which == 2) cudaMemcpy(numbers, scratch, 20, cudaMemcpyDeviceToHost);
    if (which == 3) cudaMemcpy(numbers, numbers + 4, 4, cudaMemcpyHostToDevice);
    if (which == 4) cudaMemcpyToSymbol(passed_on, numbers, 8);
    if (which == 5) stage<<<1, 1, 16385>>>(out);
    if (which == 6) many_registers<<<1, 1024>>>(out);
    cudaFree(scratch);
    if (which == 7) give<<<1, 1>>>(scratch);
    if (which == 8) cudaFree(scratch);
    return cudaGetLastError();
}

extern "C" void graph(int *) {
    cudaGraph_t graph;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGetLastError());
}
