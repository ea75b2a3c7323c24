// Starts every kernel. It hides what differs between NVRTC and hipRTC, and includes nothing.
//
// A "warp" here is 32 consecutive lanes: a whole wave on most GPUs, and half of a 64-lane one.

typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef float f32;
// Sixteen two-bit codes, each a weight plus one. Column 4s + b is in byte b at shift 2s, so one shift and mask gives
// four consecutive columns as bytes.
struct ternary { u32 codes; };

#define DEVICE static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define UNROLL _Pragma("unroll")
#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define QUIET_NAN __uint_as_float(0x7fc00000u)

// Both loop past the grid, so that a launch may be smaller than its work.
#define FOR_EACH_ROW(row, rows) for (u64 row = blockIdx.x; row < (rows); row += gridDim.x)
#define FOR_EACH_ELEMENT(at, count) \
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += (u64)gridDim.x * blockDim.x)

constexpr u32 WARP = 32;
constexpr float F16_MAX = 65504.0f;
constexpr float LOG2_E = 1.4426950408889634f;

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

static __device__ constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
static __device__ constexpr u32 least_of(u32 a, u32 b) { return a < b ? a : b; }

#ifdef __HIP__

template <class T> DEVICE T from_lane_xor(T value, u32 mask) { return __shfl_xor(value, mask, WARP); }
DEVICE float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }
DEVICE f16 round_to_f16(float x) { return {__builtin_bit_cast(u16, (_Float16)x)}; }
DEVICE int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    UNROLL for (u32 shift = 0; shift < 32; shift += 8) sum += (int)(unsigned_bytes >> shift & 255) * (i8)(signed_bytes >> shift);
    return sum;
}
template <class T> DEVICE T load_weights(const T* at) { return *at; }

#else

template <class T> DEVICE T from_lane_xor(T value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE float to_float(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE f16 round_to_f16(float x) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
}
DEVICE int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}
// Weights are read once, so they skip L1. Being volatile keeps the loads ahead of wait_for_inputs.
DEVICE u32 load_weights(const u32* at) {
    u32 word;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(word) : "l"(at));
    return word;
}
DEVICE uint4 load_weights(const uint4* at) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(at));
    return words;
}

#endif

// With dependent launch a kernel starts while earlier ones still run. Every kernel calls this before it reads what
// they write, and before it writes anything. For the same reason no activation pointer is __restrict__.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(i8 x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }

DEVICE bf16 round_to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return {(u16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// A NaN stays one, so that damaged weights are noticed.
DEVICE f16 saturate_to_f16(float x) { return round_to_f16(fabsf(x) > F16_MAX ? copysignf(F16_MAX, x) : x); }

template <class T, u32 N> struct alignas(least_of(sizeof(T) * N, 16)) Pack { T at[N]; };

// Elements `first` to `first + N` of a row of WIDTH, with zeros past its end. `first` is a multiple of N.
template <u32 N, u32 WIDTH, class T> DEVICE Pack<T, N> load_pack(const T* row, u32 first) {
    Pack<T, N> pack = {};
    if constexpr (WIDTH % N == 0) {
        if (first < WIDTH) pack = *(const Pack<T, N>*)(row + first);
    } else {
        UNROLL for (u32 i = 0; i < N; i++) if (first + i < WIDTH) pack.at[i] = row[first + i];
    }
    return pack;
}

struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Max { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };

// Every lane gets the result of its group of LANES. The order is fixed, so the bits are too.
template <u32 LANES = WARP, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = combine(value, from_lane_xor(value, mask));
    return value;
}

DEVICE int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, value);
#else
    return warp_reduce(value, Sum());
#endif
}

// Every thread gets the block's result. `identity` leaves a value unchanged.
template <class T, class Combine> DEVICE T block_reduce(T value, T identity, Combine combine) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads();  // An earlier reduction's results have been read.
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    u32 lane = threadIdx.x % WARP;
    return warp_reduce(lane < blockDim.x / WARP ? of_warp[lane] : identity, combine);
}

enum Activation { Silu, Relu2 };

template <Activation KIND> DEVICE float activate(float x) {
    if constexpr (KIND == Silu) return x / (1.0f + expf(-x));
    return x < 0.0f ? 0.0f : x * x;
}

// What a row is multiplied by before it is rounded to int8.
DEVICE float int8_scale(float largest_magnitude) { return 127.0f / fmaxf(largest_magnitude, 1e-5f); }
