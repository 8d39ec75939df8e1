// Each line is built for the device and for the host. On the host, NVIDIA's headers convert narrow floats in plain C++.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstring>

template <class To, class From> __host__ __device__ To as(From from) {
    To to = {};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// NaNs may differ in their bits.
__host__ __device__ unsigned bits(float value) { return value != value ? 1 : as<unsigned>(value); }
__host__ __device__ unsigned bits(float2 value) { return bits(value.x) * 3 + bits(value.y); }

__host__ __device__ void evaluate(const unsigned *in, unsigned long long *out) {
    unsigned a = in[0], b = in[1], c = in[2];
    int i = a, j = b;
    long long wide = (long long)i << 20 ^ c;
    float x = as<float>(a), y = as<float>(b), z = as<float>(c);
    __half2 h = as<__half2_raw>(a), g = as<__half2_raw>(b);
    __nv_bfloat162 p = as<__nv_bfloat162_raw>(a), q = as<__nv_bfloat162_raw>(b);

    *out++ = a * b + c;
    *out++ = (long long)i * j;
    *out++ = b ? a / b + a % b : 0;
    *out++ = j > 0 || j < -1 ? i / j ^ i % j : 0;
    *out++ = i / 7 + a % 1000;
    *out++ = j > 0 ? wide / j + wide % j : 0;
    *out++ = (i < j ? i : j) ^ (a > c ? a : c) ^ (i >> 1 < 0 ? -(i >> 1) : i >> 1);
    *out++ = a << b % 32 | a >> (32 - b % 32) % 32;
    *out++ = i >> b % 32 ^ wide >> c % 64;
    *out++ = (signed char)a * (short)b + (unsigned char)(c >> 8);
    *out++ = (a & b) | (~a & c);
    *out++ = bits(x + y) ^ 3 * bits(x * z) ^ 5 * bits(y - z);
    *out++ = bits(x / y);
    *out++ = bits(sqrtf(x));
    *out++ = bits(fmaf(x, y, z));
    *out++ = bits(rintf(x)) ^ 3 * bits(floorf(y)) ^ 5 * bits(ceilf(z)) ^ 7 * bits(truncf(-fabsf(x)));
    *out++ = bits((float)i) ^ 3 * bits((float)a) ^ 5 * bits((float)wide);
    *out++ = fabsf(x) < 2e9f ? (int)x : 0;
    *out++ = (x < y) + 2 * (x >= z) + 4 * (y != z) + 8 * !(x <= y);
    *out++ = bits(__half2float(__float2half_rn(x)));
    *out++ = bits(__half22float2(h));
    *out++ = bits(__half22float2(__floats2half2_rn(x, y)));
    *out++ = bits(__half22float2(__hadd2(h, g))) ^ 3 * bits(__half22float2(__hmul2(h, g)));
    *out++ = bits(__half22float2(__hsub2(h, g))) ^ 3 * bits(__half2float(__int2half_rn(i >> 14)));
    *out++ = bits(__bfloat162float(__float2bfloat16_rn(x)));
    *out++ = bits(__bfloat1622float2(__floats2bfloat162_rn(x, y)));
    *out++ = bits(__bfloat1622float2(__hadd2(p, q))) ^ 3 * bits(__bfloat1622float2(__hmul2(p, q)));
    *out++ = x == x && y == y ? __nv_cvt_float2_to_fp8x2({x, y}, __NV_SATFINITE, __NV_E4M3) : 0;
    *out++ = bits(__half22float2(__nv_cvt_fp8x2_to_halfraw2(a, __NV_E4M3)));

    // An array that is indexed by data lies in local memory, and the lanes of a warp leave these loops one by one.
    unsigned counts[16] = {}, steps = 0;
    for (unsigned rest = a; rest; rest >>= 3) counts[rest % 16] += rest;
    for (unsigned n = b % 200 + 1; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    *out++ = counts[c % 16] + steps;
}

enum { RESULTS = 30 };

extern "C" __global__ void on_device(const unsigned *in, unsigned long long *out) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    evaluate(in + 3 * row, out + RESULTS * row);
}

extern "C" void on_host(const unsigned *in, unsigned long long *out, int rows) {
    for (int row = 0; row < rows; row++) evaluate(in + 3 * row, out + RESULTS * row);
}
