// What extensions call of torch's CUDA libraries. A CPU build lacks those, and a CUDA build's would ask for the driver.
#include <c10/core/Allocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/version.h>

#include <array>

extern "C" int ptx_unknown(const char *function);

namespace c10::cuda {

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex device_count_ensure_non_zero() { return 1; }
DeviceIndex current_device() { return 0; }
cudaError_t GetDevice(DeviceIndex *device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, const bool) { return cudaSetDevice(std::max<int>(device, 0)); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return SetDevice(device); }
void set_device(DeviceIndex device, const bool) { C10_CUDA_CHECK(SetDevice(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return set_device(device), 0; }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
void warn_or_error_on_sync() {}

CUDAStream getDefaultCUDAStream(DeviceIndex) { return CUDAStream(Stream(Stream::DEFAULT, Device(kCUDA, 0))); }
CUDAStream getCurrentCUDAStream(DeviceIndex) { return getDefaultCUDAStream(); }
CUDAStream getStreamFromPool(const bool, DeviceIndex) { return getDefaultCUDAStream(); }
CUDAStream getStreamFromPool(const int, DeviceIndex) { return getDefaultCUDAStream(); }
CUDAStream getStreamFromExternal(cudaStream_t, DeviceIndex) { return getDefaultCUDAStream(); }
void setCurrentCUDAStream(CUDAStream) {}
cudaStream_t CUDAStream::stream() const { return nullptr; }
// Older releases have these two in their header.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
bool CUDAStream::query() const { return true; }
void CUDAStream::synchronize() const { device_synchronize(); }
#endif

// The type of the line's number differs between releases, and newer ones also take the driver's log.
template <class Line, class... Log> Line line_type(void (*)(int32_t, const char *, const char *, Line, bool, Log...));
using Line = decltype(line_type(c10_cuda_check_implementation));
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define AND_THE_LOG , CUDAErrorLogCapture *
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}
std::string CUDAErrorLogCapture::get_error_log_suffix() noexcept { return ""; }
#else
#define AND_THE_LOG
#endif

void c10_cuda_check_implementation(const int32_t error, const char *file, const char *, const Line line, const bool AND_THE_LOG) {
    if (!error) return;
    cudaGetLastError();
    TORCH_CHECK(false, "CUDA error at ", file, ":", line, ": ", cudaGetErrorString((cudaError_t)error));
}

// The allocator's interface has dozens of virtual functions, which change with each release. All of them lead here.
static void refuse_allocator() {
    ptx_unknown("c10::cuda::CUDACachingAllocator");
    TORCH_CHECK(false, "the emulator does not know c10::cuda::CUDACachingAllocator");
}
static const auto refusals = [] {
    std::array<void (*)(), 256> functions;
    return functions.fill(refuse_allocator), functions;
}();
static const void *refusing_allocator = refusals.data();
std::atomic<CUDACachingAllocator::CUDAAllocator *> CUDACachingAllocator::allocator((CUDAAllocator *)&refusing_allocator);

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp *getDeviceProperties(c10::DeviceIndex) {
    static cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, 0), &properties;
}
cudaDeviceProp *getCurrentDeviceProperties() { return getDeviceProperties(0); }
int warp_size() { return getCurrentDeviceProperties()->warpSize; }
c10::Allocator *getCUDADeviceAllocator() { return c10::GetAllocator(c10::kCUDA); }

}  // namespace at::cuda
