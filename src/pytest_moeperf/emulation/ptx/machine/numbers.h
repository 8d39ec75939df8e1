// PTX's types. `from_T` reads a register's bits as a value to compute with, and `to_T` rounds a value back to bits.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

#define WHOLE(name, type) \
    typedef type name;    \
    INLINE name from_##name(name bits) { return bits; } \
    INLINE name to_##name(name value) { return value; }
#define WHOLES(bits) WHOLE(b##bits, uint##bits##_t) WHOLE(u##bits, uint##bits##_t) WHOLE(s##bits, int##bits##_t)
WHOLES(8) WHOLES(16) WHOLES(32) WHOLES(64)
typedef unsigned __int128 u128;
typedef __int128 s128;

typedef u32 pred;
INLINE pred from_pred(u32 bits) { return bits & 1; }
INLINE u32 to_pred(pred value) { return value & 1; }

// The narrow types are computed in float, which is wide enough that a sum or a product is not changed by rounding twice.
typedef float f32, f16, bf16;
INLINE f32 from_f32(u32 bits) { return (union { u32 bits; f32 value; }){.bits = bits}.value; }
INLINE u32 to_f32(f32 value) { return (union { f32 value; u32 bits; }){.value = value}.bits; }

typedef double f64;
INLINE f64 from_f64(u64 bits) { return (union { u64 bits; f64 value; }){.bits = bits}.value; }
INLINE u64 to_f64(f64 value) { return (union { f64 value; u64 bits; }){.value = value}.bits; }

INLINE bf16 from_bf16(u32 bits) { return from_f32(bits << 16); }
INLINE u32 to_bf16(f32 value) {
    u32 bits = to_f32(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// These two take a small float without its sign, as bits of exponent above `digits` bits of fraction.
INLINE f32 widened(u32 bits, int digits, int bias) {
    f32 normal = from_f32((bits << (23 - digits)) + ((127 - bias) << 23));
    return bits >> digits ? normal : (f32)(s32)bits * from_f32((128 - bias - digits) << 23);
}
INLINE u32 narrowed(f32 size, int digits, int bias) {
    u32 bits = to_f32(size), dropped = 23 - digits;
    u32 normal = (bits - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    // The last digit of this number is worth one subnormal step, so adding to it does the rounding.
    f32 ruler = from_f32((128 - bias + dropped) << 23);
    return bits >> 23 > 127u - bias ? normal : to_f32(size + ruler) - to_f32(ruler);
}

INLINE f16 from_f16(u32 bits) {
    u32 size = bits & 0x7fff;
    return from_f32((size >= 0x7c00 ? size << 13 | 0x7f800000 : to_f32(widened(size, 10, 15))) | bits >> 15 << 31);
}
INLINE u32 to_f16(f32 value) {
    u32 size = fabsf(value) >= 65536 ? 0x7c00 : narrowed(fabsf(value), 10, 15);
    return value != value ? 0x7fff : size | to_f32(value) >> 31 << 15;
}

INLINE f32 from_e4m3(u32 bits) {
    return (bits & 0x7f) == 0x7f ? NAN : from_f32(to_f32(widened(bits & 0x7f, 3, 7)) | bits >> 7 << 31);
}
INLINE u32 to_finite_e4m3(f32 value) {
    return value != value ? 0x7f : narrowed(fminf(fabsf(value), 448), 3, 7) | to_f32(value) >> 31 << 7;
}

INLINE f32 from_e5m2(u32 bits) { return from_f16(bits << 8); }
INLINE u32 to_finite_e5m2(f32 value) {
    return value != value ? 0x7f : narrowed(fminf(fabsf(value), 57344), 2, 15) | to_f32(value) >> 31 << 7;
}

// This type has no NaN, and a NaN becomes its largest value.
INLINE f32 from_e2m1(u32 bits) { return from_f32(to_f32(widened(bits & 7, 1, 1)) | bits >> 3 << 31); }
INLINE u32 to_finite_e2m1(f32 value) {
    return value != value ? 7 : narrowed(fminf(fabsf(value), 6), 1, 1) | to_f32(value) >> 31 << 3;
}

// This is a power of two, with no sign and no zero.
INLINE f32 from_ue8m0(u32 bits) { return (bits &= 0xff) == 0xff ? NAN : bits ? from_f32(bits << 23) : 0x1p-127f; }
INLINE u32 to_ue8m0(f32 value, int rounds_up, int is_finite) {
    u32 exponent = to_f32(value) >> 23 & 0xff;
    exponent += rounds_up && fabsf(value) > from_ue8m0(exponent);
    return is_finite && value == value && exponent == 0xff ? 0xfe : exponent;
}

// A tf32 is stored as a float, whose last 13 bits the tensor cores ignore.
INLINE f32 from_tf32(u32 bits) { return from_f32(bits & ~0x1fff); }
INLINE u32 to_tf32(f32 value, int ties_away) {
    u32 bits = to_f32(value);
    return (value != value ? 0x7fffffff : bits + 0xfff + (ties_away | (bits >> 13 & 1))) & ~0x1fff;
}

// A float that rounds to a narrower type as the double would. Its last bit says whether anything was dropped.
INLINE f32 sticky(double exact) {
    f32 near = (f32)exact;
    return near == exact || exact != exact ? near : from_f32((to_f32(near) - (fabsf(near) > fabs(exact))) | 1);
}

// A product of floats is exact in a double, but a sum may not be. This moves a rounded sum towards the true one.
INLINE double nudged_sum(double a, double b) {
    double sum = a + b, from_b = sum - a, lost = (a - (sum - from_b)) + (b - from_b);
    return lost > 0 ? sum + fabs(sum) * 0x1p-52 : lost < 0 ? sum - fabs(sum) * 0x1p-52 : sum;
}
INLINE f32 sticky_sum(double a, double b) { return sticky(nudged_sum(a, b)); }
INLINE f32 directed_sum(double a, double b, int up) {
    double sum = up ? nudged_sum(a, b) : -nudged_sum(-a, -b);
    f32 near = (f32)sum;
    return (up ? near < sum : near > sum) ? nextafterf(near, up ? INFINITY : -INFINITY) : near;
}
INLINE f32 sum_rp(double a, double b) { return directed_sum(a, b, 1); }
INLINE f32 sum_rm(double a, double b) { return directed_sum(a, b, 0); }
INLINE f32 sum_rz(double a, double b) { return directed_sum(a, b, a + b <= 0); }
INLINE f32 rounded_rp(double exact) { return sum_rp(exact, copysign(0, exact)); }
INLINE f32 rounded_rm(double exact) { return sum_rm(exact, copysign(0, exact)); }
INLINE f32 rounded_rz(double exact) { return sum_rz(exact, copysign(0, exact)); }

INLINE f32 flushed(f32 value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }
INLINE f16 flushed_f16(f16 value) { return to_f16(value) & 0x7c00 ? value : copysignf(0, value); }
INLINE f64 flushed_f64(f64 value) { return fabs(value) < 0x1p-1022 ? copysign(0, value) : value; }
#define flushed_f32 flushed
#define flushed_bf16 flushed
INLINE f32 saturated(f32 value) { return value > 0 ? (value < 1 ? value : 1) : 0; }

// A NaN loses to a number, and -0 is below +0.
#define op_fmin(a, b) ((a) < (b) || (b) != (b) || ((a) == (b) && signbit(a)) ? (a) : (b))
#define op_fmax(a, b) (-op_fmin(-(a), -(b)))
#define op_fminNaN(a, b) (op_nan(a, b) ? NAN : op_fmin(a, b))
#define op_fmaxNaN(a, b) (op_nan(a, b) ? NAN : op_fmax(a, b))

#define LEAST(type) ((type)((type)-1 < 0 ? 1ull << (8 * sizeof(type) - 1) : 0))
#define MOST(type) ((type)~LEAST(type))

INLINE u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

// PTX names these operations in the modifiers of several instructions.
#define op_add(a, b) ((a) + (b))
#define op_sub(a, b) ((a) - (b))
#define op_mul(a, b) ((a) * (b))
#define op_and(a, b) ((a) & (b))
#define op_or(a, b) ((a) | (b))
#define op_xor(a, b) ((a) ^ (b))
#define op_min(a, b) ((a) < (b) ? (a) : (b))
#define op_max(a, b) ((a) > (b) ? (a) : (b))
#define op_exch(a, b) (b)
#define op_inc(a, b) ((a) >= (b) ? 0 : (a) + 1)
#define op_dec(a, b) ((a) == 0 || (a) > (b) ? (b) : (a) - 1)
#define op_eq(a, b) ((a) == (b))
#define op_ne(a, b) (((a) < (b)) | ((a) > (b)))
#define op_lt(a, b) ((a) < (b))
#define op_le(a, b) ((a) <= (b))
#define op_gt(a, b) ((a) > (b))
#define op_ge(a, b) ((a) >= (b))
#define op_lo op_lt
#define op_ls op_le
#define op_hi op_gt
#define op_hs op_ge
#define op_nan(a, b) (((a) != (a)) | ((b) != (b)))
#define op_num(a, b) (!op_nan(a, b))
#define op_equ(a, b) (!op_ne(a, b))
#define op_neu(a, b) (!op_eq(a, b))
#define op_ltu(a, b) (!op_ge(a, b))
#define op_leu(a, b) (!op_gt(a, b))
#define op_gtu(a, b) (!op_le(a, b))
#define op_geu(a, b) (!op_lt(a, b))
#define op_rni(a) _Generic(a, f64: rint, default: rintf)(a)
#define op_rzi(a) _Generic(a, f64: trunc, default: truncf)(a)
#define op_rmi(a) _Generic(a, f64: floor, default: floorf)(a)
#define op_rpi(a) _Generic(a, f64: ceil, default: ceilf)(a)
