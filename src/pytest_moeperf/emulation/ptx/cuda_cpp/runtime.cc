// The CUDA runtime that host code is linked to. Each operation ends before it returns, so streams have nothing to do.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>

// This is a kernel or a variable.
struct Symbol { const char *library; size_t unit; const char *name; };

extern "C" {
// runtime.py fills these in, in this order. Each returns a negative number if it failed.
struct {
    int64_t (*launch)(const Symbol *kernel, const unsigned *sizes, void **arguments);
    int64_t (*kernel_attributes)(const Symbol *kernel, int *registers_shared_and_threads);
    int64_t (*address_of)(const Symbol *variable);
    int64_t (*attribute)(int which);
    int64_t (*properties)(char *name, size_t *total_and_free_bytes);
    int64_t (*allocate)(size_t size, bool is_pinned);
    int64_t (*release)(const void *address);
    int64_t (*check_access)(const char *function, const void *address, size_t size, bool must_be_on_gpu);
    int64_t (*encode_tiled)(void *map, const int64_t *numbers, const void *sizes, const void *strides, const void *box, const void *steps);
    int64_t (*unknown)(const char *function);
    int64_t (*fault)(char *message, size_t room);
} ptx_gpu;
}

namespace {

struct Registered { Symbol symbol; size_t size; unsigned shared_limit = ~0u; };
auto &registry = *new std::map<const void *, Registered>;

Registered &registered(const void *address) {
    auto [entry, is_new] = registry.try_emplace(address);
    Dl_info place;
    if (is_new && dladdr(address, &place)) entry->second.symbol = {place.dli_fname, 0, nullptr};
    return entry->second;
}
const Symbol *symbol_at(const void *address) { return &registered(address).symbol; }

void add_symbol(void **unit, const void *address, const char *name, size_t size) {
    Registered &entry = registered(address);
    entry.symbol.unit = (size_t)unit, entry.symbol.name = name, entry.size = size;
}

thread_local cudaError_t last_error;
char fault_message[2048];

cudaError_t refused(cudaError_t error) { return last_error = error; }

// As on a GPU, every call fails after a fault. A gap is no error to host code, which may well exit at one.
cudaError_t status() { return ptx_gpu.fault && ptx_gpu.fault(fault_message, sizeof fault_message) > 0 ? cudaErrorLaunchFailure : cudaSuccess; }

template <class Value> cudaError_t answer(Value *place, decltype(Value()) value) { return *place = value, status(); }

cudaError_t launch(const void *function, const cudaLaunchConfig_t &how, void **arguments) {
    unsigned cluster = 1;
    for (const cudaLaunchAttribute *it = how.attrs; it < how.attrs + how.numAttrs; it++)
        if (it->id == cudaLaunchAttributeClusterDimension) cluster = it->val.clusterDim.x * it->val.clusterDim.y * it->val.clusterDim.z;
    dim3 grid = how.gridDim, block = how.blockDim;
    unsigned sizes[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z, (unsigned)how.dynamicSmemBytes, cluster, registered(function).shared_limit};
    ptx_gpu.launch(symbol_at(function), sizes, arguments);
    return status();
}

cudaError_t allocate(void **address, size_t size, bool is_pinned) {
    int64_t allocated = ptx_gpu.allocate(size, is_pinned);
    *address = (void *)std::max<int64_t>(allocated, 0);
    return allocated < 0 ? refused(cudaErrorMemoryAllocation) : status();
}

cudaError_t copy(const char *function, void *to, const void *from, size_t size, cudaMemcpyKind kind) {
    bool writes_gpu = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    bool reads_gpu = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    if (size && !ptx_gpu.check_access(function, to, size, writes_gpu) && !ptx_gpu.check_access(function, from, size, reads_gpu))
        memmove(to, from, size);
    return status();
}

char *variable_at(const void *symbol) { return (char *)std::max<int64_t>(ptx_gpu.address_of(symbol_at(symbol)), 0); }

// The angle brackets of a launch leave their sizes here, and then call the kernel like any function.
thread_local cudaLaunchConfig_t pushed;

using Clock = std::chrono::steady_clock;

}  // namespace

struct CUevent_st { Clock::time_point time; };

extern "C" {

// linking.py writes `__cudaRegisterFatBinary` for each unit. The handle that it returns is the unit's number.
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterFunction(void **unit, const char *function, char *, const char *name, ...) { add_symbol(unit, function, name, 0); }
void __cudaRegisterVar(void **unit, char *variable, char *, const char *name, int, size_t size, ...) { add_symbol(unit, variable, name, size); }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }

// Launches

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
int ptx_name_kernel(const void *function, const char *name) { return add_symbol(0, function, name, 0), 0; }
void ptx_launch_pushed(const void *function, void **arguments) { launch(function, pushed, arguments); }
int ptx_unknown(const char *function) { return ptx_gpu.unknown(function), 0; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *function) {
    int numbers[] = {1, 0, 1024};
    ptx_gpu.kernel_attributes(symbol_at(function), numbers);
    unsigned limit = registered(function).shared_limit;
    *attributes = {};
    attributes->numRegs = numbers[0], attributes->sharedSizeBytes = numbers[1], attributes->maxThreadsPerBlock = numbers[2];
    attributes->maxDynamicSharedSizeBytes = limit == ~0u ? (48 << 10) - numbers[1] : limit;
    attributes->ptxVersion = attributes->binaryVersion =
        10 * ptx_gpu.attribute(cudaDevAttrComputeCapabilityMajor) + ptx_gpu.attribute(cudaDevAttrComputeCapabilityMinor);
    return status();
}
cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute which, int value) {
    if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return status();
    if (value < 0 || value > ptx_gpu.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return refused(cudaErrorInvalidValue);
    return answer(&registered(function).shared_limit, value);
}
cudaError_t cudaFuncSetCacheConfig(const void *, cudaFuncCache) { return status(); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads, size_t shared, unsigned) {
    if (threads <= 0) return refused(cudaErrorInvalidValue);
    cudaFuncAttributes kernel;
    cudaFuncGetAttributes(&kernel, function);
    int64_t padded = (threads + 31) / 32 * 32, registers = (kernel.numRegs + 7) / 8 * 8;
    int64_t room = shared + kernel.sharedSizeBytes + ptx_gpu.attribute(cudaDevAttrReservedSharedMemoryPerBlock);
    return answer(blocks, std::min({ptx_gpu.attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
                                    ptx_gpu.attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / padded,
                                    ptx_gpu.attribute(cudaDevAttrMaxRegistersPerMultiprocessor) / (registers * padded),
                                    ptx_gpu.attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / room}));
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads, size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, 0);
}

// Memory

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, false); }
cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t) { return allocate(address, size, false); }
cudaError_t cudaMallocManaged(void **address, size_t size, unsigned) { return allocate(address, size, false); }
cudaError_t cudaMallocHost(void **address, size_t size) { return allocate(address, size, true); }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) { return allocate(address, size, true); }
cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) { return answer(device, host); }
cudaError_t cudaFree(void *address) {
    // A static object may free its memory after Python has ended.
    if (ptx_gpu.release) ptx_gpu.release(address);
    return status();
}
cudaError_t cudaFreeAsync(void *address, cudaStream_t) { return cudaFree(address); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) { return copy(__func__, to, from, size, kind); }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t) { return copy(__func__, to, from, size, kind); }
cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind) {
    if (width > std::min(to_pitch, from_pitch)) return refused(cudaErrorInvalidPitchValue);
    for (size_t row = 0; row < height; row++) copy(__func__, (char *)to + row * to_pitch, (char *)from + row * from_pitch, width, kind);
    return status();
}
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t) {
    return cudaMemcpy2D(to, to_pitch, from, from_pitch, width, height, kind);
}
cudaError_t cudaMemset(void *address, int value, size_t size) {
    if (size && !ptx_gpu.check_access(__func__, address, size, true)) memset(address, value, size);
    return status();
}
cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t) { return cudaMemset(address, value, size); }

cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) { return answer(address, variable_at(symbol)); }
cudaError_t cudaGetSymbolSize(size_t *size, const void *symbol) { return answer(size, registered(symbol).size); }
cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset, cudaMemcpyKind kind) {
    return copy(__func__, variable_at(symbol) + offset, from, size, kind == cudaMemcpyDefault ? cudaMemcpyHostToDevice : kind);
}
cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
    return copy(__func__, to, variable_at(symbol) + offset, size, kind == cudaMemcpyDefault ? cudaMemcpyDeviceToHost : kind);
}
cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t) {
    return cudaMemcpyToSymbol(symbol, from, size, offset, kind);
}
cudaError_t cudaMemcpyFromSymbolAsync(void *to, const void *symbol, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t) {
    return cudaMemcpyFromSymbol(to, symbol, size, offset, kind);
}

// Streams and events

cudaError_t cudaDeviceSynchronize() { return status(); }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return answer(stream, (cudaStream_t) new char); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return status(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return status(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return status(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return status(); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *capture) { return answer(capture, cudaStreamCaptureStatusNone); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return answer(priority, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return status();
}
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *data) { return function(data), status(); }

cudaError_t cudaEventCreate(cudaEvent_t *event) { return answer(event, new CUevent_st); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    return event ? answer(&event->time, Clock::now()) : refused(cudaErrorInvalidResourceHandle);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return status(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return status(); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start || !end) return refused(cudaErrorInvalidResourceHandle);
    return answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// The device

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? refused(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int device) {
    // Host code may divide by an attribute that is not known.
    return device ? refused(cudaErrorInvalidDevice) : (*value = std::abs(ptx_gpu.attribute(which)), cudaSuccess);
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    char name[sizeof cudaDeviceProp::name];
    size_t bytes[2];
    ptx_gpu.properties(name, bytes);
    return *total = bytes[0], answer(free, bytes[1]);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    if (device) return refused(cudaErrorInvalidDevice);
    cudaDeviceProp &gpu = *properties = {};
    size_t bytes[2];
    ptx_gpu.properties(gpu.name, bytes);
    gpu.totalGlobalMem = bytes[0];
#define COPY(field, which) gpu.field = ptx_gpu.attribute(cudaDevAttr##which)
    COPY(major, ComputeCapabilityMajor), COPY(minor, ComputeCapabilityMinor), COPY(multiProcessorCount, MultiProcessorCount);
    COPY(warpSize, WarpSize), COPY(maxThreadsPerBlock, MaxThreadsPerBlock), COPY(l2CacheSize, L2CacheSize);
    COPY(maxThreadsDim[0], MaxBlockDimX), COPY(maxThreadsDim[1], MaxBlockDimY), COPY(maxThreadsDim[2], MaxBlockDimZ);
    COPY(maxGridSize[0], MaxGridDimX), COPY(maxGridSize[1], MaxGridDimY), COPY(maxGridSize[2], MaxGridDimZ);
    COPY(sharedMemPerBlock, MaxSharedMemoryPerBlock), COPY(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    COPY(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor), COPY(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
    COPY(regsPerBlock, MaxRegistersPerBlock), COPY(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    COPY(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor), COPY(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    COPY(totalConstMem, TotalConstantMemory), COPY(unifiedAddressing, UnifiedAddressing);
    return cudaSuccess;
}

// Errors

cudaError_t cudaPeekAtLastError() { return status() ? cudaErrorLaunchFailure : last_error; }
cudaError_t cudaGetLastError() {
    cudaError_t error = cudaPeekAtLastError();
    return last_error = cudaSuccess, error;
}
const char *cudaGetErrorName(cudaError_t error) {
#define NAME(name) if (error == name) return #name
    NAME(cudaSuccess); NAME(cudaErrorLaunchFailure); NAME(cudaErrorInvalidValue); NAME(cudaErrorInvalidDevice);
    NAME(cudaErrorMemoryAllocation); NAME(cudaErrorInvalidPitchValue); NAME(cudaErrorInvalidResourceHandle);
    return "cudaErrorUnknown";
}
const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorLaunchFailure ? fault_message : error ? cudaGetErrorName(error) : "no error";
}

// The driver

CUresult cuGetErrorName(CUresult error, const char **name) { return *name = cudaGetErrorName((cudaError_t)error), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS; }
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
                                const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    int64_t numbers[] = {type, rank, (int64_t)address, interleave, swizzle, promotion, fill};
    ptx_gpu.encode_tiled(map, numbers, sizes, strides, box, steps);
    return (CUresult)status();
}

static const char *unknown_entry;
static int call_unknown_entry() { return ptx_unknown(unknown_entry); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult *result) {
    if (result) *result = cudaDriverEntryPointSuccess;
    if (!strcmp(name, "cuTensorMapEncodeTiled")) return answer(function, (void *)cuTensorMapEncodeTiled);
    if (!strcmp(name, "cuGetErrorName")) return answer(function, (void *)cuGetErrorName);
    if (!strcmp(name, "cuGetErrorString")) return answer(function, (void *)cuGetErrorString);
    unknown_entry = strdup(name);
    return answer(function, (void *)call_unknown_entry);
}
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

}
