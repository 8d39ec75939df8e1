// Each line is built for the device and for the host. On the host, NVIDIA's headers convert in plain C++.
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <cstring>

template <class To, class From> __host__ __device__ To as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// NaNs may differ in their bits.
__host__ __device__ unsigned bits(unsigned short half, unsigned infinity) { return (half & 0x7fff) > infinity ? 1 : half; }
__host__ __device__ unsigned bits(__half2_raw pair) { return bits(pair.x, 0x7c00) << 16 | bits(pair.y, 0x7c00); }
__host__ __device__ unsigned bits(__nv_bfloat162_raw pair) { return bits(pair.x, 0x7f80) << 16 | bits(pair.y, 0x7f80); }

__host__ __device__ void evaluate(const unsigned *in, unsigned *out) {
    float2 floats = {as<float>(in[0]), as<float>(in[1])};
    __half2_raw halves = as<__half2_raw>(in[0]);

    *out++ = __nv_cvt_float2_to_fp8x2(floats, __NV_SATFINITE, __NV_E5M2);
    *out++ = __nv_cvt_halfraw2_to_fp8x2(halves, __NV_SATFINITE, __NV_E5M2);
    *out++ = __nv_cvt_halfraw2_to_fp8x2(halves, __NV_SATFINITE, __NV_E4M3);
    *out++ = bits(__nv_cvt_fp8x2_to_halfraw2(in[0], __NV_E5M2));
    *out++ = __nv_cvt_float2_to_fp4x2(floats, __NV_E2M1, cudaRoundNearest);
    *out++ = bits(__nv_cvt_fp4x2_to_halfraw2(in[0], __NV_E2M1));
    *out++ = __nv_cvt_float2_to_e8m0x2(floats, __NV_SATFINITE, cudaRoundPosInf);
    *out++ = __nv_cvt_float2_to_e8m0x2(floats, __NV_NOSAT, cudaRoundPosInf);
    *out++ = __nv_cvt_float2_to_e8m0x2(floats, __NV_SATFINITE, cudaRoundZero);
    *out++ = bits(__nv_cvt_e8m0x2_to_bf162raw(in[0]));
}

enum { RESULTS = 10 };

extern "C" __global__ void on_device(const unsigned *in, unsigned *out) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    evaluate(in + 2 * row, out + RESULTS * row);
}

extern "C" void on_host(const unsigned *in, unsigned *out, int rows) {
    for (int row = 0; row < rows; row++) evaluate(in + 2 * row, out + RESULTS * row);
}
