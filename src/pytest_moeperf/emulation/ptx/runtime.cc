// What host code calls of the CUDA runtime. It is linked into that code, hidden, so that no real runtime is met.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>

extern "C" {
// host_code.py fills these in. Each returns a negative number if it failed.
__attribute__((visibility("default"))) struct {
    int (*launch)(const char *kernel, const unsigned *sizes, void **arguments);
    int (*registers)(const char *kernel);
    int (*attribute)(int which);
    int (*unknown)(const char *function);
} ptx_card;
}

static const char *&name_of(const void *function) {
    static std::map<const void *, const char *> names;
    return names[function];
}

// A launch may have 48 KiB of shared memory without asking for more first.
static unsigned &shared_limit_of(const void *function) {
    static std::map<const void *, unsigned> limits;
    return limits.emplace(function, 48 << 10).first->second;
}

static cudaError_t launch(const void *function, const cudaLaunchConfig_t &how, void **arguments) {
    unsigned cluster = 1;
    for (const cudaLaunchAttribute *it = how.attrs; it < how.attrs + how.numAttrs; it++)
        if (it->id == cudaLaunchAttributeClusterDimension) cluster = it->val.clusterDim.x * it->val.clusterDim.y * it->val.clusterDim.z;
    dim3 grid = how.gridDim, block = how.blockDim;
    unsigned sizes[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z, (unsigned)how.dynamicSmemBytes, cluster, shared_limit_of(function)};
    return ptx_card.launch(name_of(function), sizes, arguments) < 0 ? cudaErrorLaunchFailure : cudaSuccess;
}

// The angle brackets of a launch leave their sizes here, and then call the kernel like any function.
static cudaLaunchConfig_t pushed;

extern "C" {
void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar(...) {}
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterFunction(void **, const char *function, char *, const char *name, ...) { name_of(function) = name; }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *) { return pushed = {grid, block, shared}, 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *) {
    return *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, 0;
}
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t) {
    return launch(function, {grid, block, shared}, arguments);
}
int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, void *) {
    return launch(function, {grid, block, shared}, arguments);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function, void **arguments) { return launch(function, *how, arguments); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *function) {
    *attributes = {};
    return (attributes->numRegs = ptx_card.registers(name_of(function))) < 0 ? cudaErrorInvalidValue : cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
    return (*value = ptx_card.attribute(which)) < 0 ? cudaErrorInvalidValue : cudaSuccess;
}
// The limits are those of a multiprocessor of the data centre GPUs since SM80.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads, size_t shared, unsigned) {
    int registers = (ptx_card.registers(name_of(function)) + 7) / 8 * 8, room = ptx_card.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    if (registers <= 0) return cudaErrorInvalidValue;
    return *blocks = std::min({32, 2048 / threads, 65536 / (registers * threads), (room + 1024) / int(shared + 1024)}), cudaSuccess;
}
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute which, int value) {
    if (which == cudaFuncAttributeMaxDynamicSharedMemorySize) shared_limit_of(function) = value;
    return cudaSuccess;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t) { return "an error of the emulated GPU"; }
}
