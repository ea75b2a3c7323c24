// AMD's side of what `cuda.cuh` also defines, after the part of the CUDA language that the kernels use.
// That part stands in for hipRTC's own header, over the compiler's builtins and its device library.

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };

extern "C" __device__ __attribute__((const)) unsigned long __ockl_get_num_groups(u32 axis);
#define threadIdx (uint2{__builtin_amdgcn_workitem_id_x(), 0})
#define blockDim (uint2{(u32)__builtin_amdgcn_workgroup_size_x(), 1})
#define blockIdx (uint2{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()})
#define gridDim (uint2{(u32)__ockl_get_num_groups(0), (u32)__ockl_get_num_groups(1)})

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE u32 atomicAdd(u32* at, u32 added) { return __hip_atomic_fetch_add(at, added, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }

#define FROM_DEVICE_LIBRARY(name)                                           \
    extern "C" __device__ __attribute__((const)) float __ocml_##name##_f32(float); \
    DEVICE float name##f(float x) { return __ocml_##name##_f32(x); }
FROM_DEVICE_LIBRARY(exp)
FROM_DEVICE_LIBRARY(exp2)
FROM_DEVICE_LIBRARY(log)
FROM_DEVICE_LIBRARY(log1p)
FROM_DEVICE_LIBRARY(rsqrt)
FROM_DEVICE_LIBRARY(sin)
FROM_DEVICE_LIBRARY(cos)

DEVICE void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE double fmax(double a, double b) { return __builtin_fmax(a, b); }
DEVICE double ceil(double x) { return __builtin_ceil(x); }
DEVICE float copysignf(float magnitude, float sign) { return __builtin_copysignf(magnitude, sign); }
DEVICE float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
// For finite numbers other than zero.
DEVICE int ilogbf(float x) { return __builtin_amdgcn_frexp_expf(x) - 1; }
DEVICE bool isinf(float x) { return __builtin_isinf(x); }
DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
DEVICE int __float2int_rn(float x) { return (int)__builtin_rintf(x); }
DEVICE u32 __float2uint_rn(float x) { return (u32)__builtin_rintf(x); }
// The product is rounded before anything is added to it.
DEVICE float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}

// What `word` comes from is not moved past this point, and what comes from it is not moved before.
template <class T> DEVICE void pin(T& word) { asm volatile("" : "+v"(word)); }

// `mask` is a power of two below WARP, and known once the caller's loop is unrolled. Unlike a shuffle, DPP and
// permlane take no trip through the LDS.
DEVICE int word_from_lane_xor(int word, u32 mask) {
#define DPP(control) __builtin_amdgcn_update_dpp(0, word, control, 15, 15, true)
#define SWIZZLE(mask) __builtin_amdgcn_ds_swizzle(word, mask << 10 | 31)
    if (mask == 1) return DPP(0xb1);
    if (mask == 2) return DPP(0x4e);
#ifdef __GFX9__
    return mask == 4 ? SWIZZLE(4) : mask == 8 ? SWIZZLE(8) : SWIZZLE(16);
#else
    if (mask == 4) return DPP(0x164);
    if (mask == 8) return DPP(0x168);
    word = __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
    // LLVM 19 would sink the exchange into a later branch that the other lanes do not take.
    pin(word);
    return word;
#endif
#undef DPP
#undef SWIZZLE
}

template <class T> DEVICE T from_lane_xor(T value, u32 mask) {
    struct Words { int at[sizeof(T) / 4]; };
    Words words = __builtin_bit_cast(Words, value);
    UNROLL for (int& word : words.at) word = word_from_lane_xor(word, mask);
    return __builtin_bit_cast(T, words);
}

DEVICE float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }
DEVICE f16 round_to_f16(float x) { return {__builtin_bit_cast(u16, (_Float16)x)}; }

DEVICE float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

// Four int8 codes as f16, each divided by 128 and multiplied by the f16 in the low half of `scale_bits`.
DEVICE uint2 widen_codes(u32 codes, u32 scale_bits) {
    float step = to_float(f16{(u16)scale_bits}) * (1.0f / 128);
    auto widen = [=](u32 index) { return (u32)round_to_f16((i8)(codes >> 8 * index) * step).bits; };
    return {widen(0) | widen(1) << 16, widen(2) | widen(3) << 16};
}

// Each of `bytes` is from 0 to LARGEST.
template <u32 LARGEST = 127> DEVICE int dot4(u32 bytes, u32 signed_bytes, int sum) {
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(false, bytes, true, signed_bytes, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    if (LARGEST <= 127) return __builtin_amdgcn_sdot4(bytes, signed_bytes, sum, false);
    // Both sides are signed here, so 128 comes off each byte and is then given back.
    return __builtin_amdgcn_sdot4(bytes ^ 0x80808080, signed_bytes, sum, false) - __builtin_amdgcn_sdot4(0x80808080, signed_bytes, 0, false);
#else
    UNROLL for (u32 shift = 0; shift < 32; shift += 8) sum += (int)(bytes >> shift & 255) * (i8)(signed_bytes >> shift);
    return sum;
#endif
}

DEVICE u32 pick_bytes(u32 low, u32 high, u32 indices) { return __builtin_amdgcn_perm(high, low, indices); }

template <class T> DEVICE T load_weights(const T* at) { return *at; }

// It would only help a kernel that starts early.
DEVICE void prefetch(const void*) {}

// Counts up to `last` and then from zero again, and returns the count before. It releases and acquires at once.
DEVICE u32 count_arrival(u32* count, u32 last) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    u32 before = __builtin_amdgcn_atomic_inc32(count, last, __ATOMIC_RELAXED, "agent");
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    return before;
}

// A wave's fence waits only for its own stores, and a barrier does not wait until they reach the shared cache.
DEVICE void finish_stores() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }

// HIP starts a kernel only when the one before it has finished.
DEVICE void wait_for_inputs() {}
