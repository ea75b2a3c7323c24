// What all kernels share: loops over the grid, conversions, wide loads and reductions.

#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define QUIET_NAN __uint_as_float(0x7fc00000u)

// Both loop past the grid, so that a launch may be smaller than its work.
#define FOR_EACH_ROW(row, rows) for (u64 row = blockIdx.x; row < (rows); row += gridDim.x)
#define FOR_EACH_ELEMENT(at, count) \
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += (u64)gridDim.x * blockDim.x)

constexpr float F16_MAX = 65504.0f;
// Weights are multiplied by this as they are rounded to f16, so that small scales do not become denormal.
constexpr float F16_GAIN = 64.0f;
constexpr float LOG2_E = 1.4426950408889634f;

static constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
static constexpr u32 least_of(u32 a, u32 b) { return a < b ? a : b; }
static constexpr u32 greatest_of(u32 a, u32 b) { return a > b ? a : b; }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(i8 x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }

// Number `i` of those that are packed in `words`.
template <class T> DEVICE float float_in(const u32* words, u32 i) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
    else return to_float(T{(u16)(words[i / 2] >> i % 2 * 16)});
}

DEVICE bf16 round_to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
    bf16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
#else
    u32 bits = __float_as_uint(x);
    return {(u16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <class T> DEVICE T round_to(float x) {
    if constexpr (same_type<T, f16>) return round_to_f16(x);
    else if constexpr (same_type<T, bf16>) return round_to_bf16(x);
    else return x;
}

// A NaN stays one, so that damaged weights are noticed.
DEVICE float clamp_to_f16(float x) { return fabsf(x) > F16_MAX ? copysignf(F16_MAX, x) : x; }
DEVICE f16 saturate_to_f16(float x) { return round_to_f16(clamp_to_f16(x)); }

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

// Orders as the float does.
DEVICE u32 key_of(float x) {
    u32 bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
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

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    return warp_reduce(value, [](u32 a, u32 b) { return greatest_of(a, b); });
#endif
}

// The sum over this lane and those before it.
DEVICE u32 running_sum(u32 own) {
    u32 running = own;
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) {
        u32 other = from_lane_xor(own, mask);
        running += threadIdx.x & mask ? other : 0, own += other;
    }
    return running;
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

enum Activation { Silu, Relu2, Sigmoid, Gelu, GeluTanh, Tanh, ClampedSwish, Clamped, CappedSwish, Capped };

// The constants of the last four, which other kernels leave out.
#ifndef LIMIT
#define LIMIT 0.0f
#define SLOPE 0.0f
#define OF_UP 0.0f
#endif

// The series are `ERFC_SERIES` and `GELU_TANH_SERIES` of the plan.
template <Activation KIND> DEVICE float activate(float x) {
    if constexpr (KIND == Silu) return x * logistic(x);
    if constexpr (KIND == Sigmoid) return 1.0f / (1.0f + expf(-x));
    if constexpr (KIND == GeluTanh) return x * logistic(x * (1.5957692f + 0.071354814f * x * x));
    if constexpr (KIND == Gelu) {
        float z = fabsf(x) * 0.70710678f, t = 2.0f / (2.0f + z);
        float high = 0.27886808f + t * (-1.135204f + t * (1.4885159f + t * (-0.82215226f + t * 0.17087277f)));
        float series = -1.2655122f + t * (1.0000237f + t * (0.37409195f + t * (0.09678418f + t * (-0.18628806f + t * high))));
        float tail = 0.5f * t * expf(series - z * z);
        return x * (x < 0.0f ? tail : 1.0f - tail);
    }
    if constexpr (KIND == Tanh) {
        // Near zero, the difference would lose its digits.
        float square = x * x, series = x * (1.0f + square * (-1.0f / 3 + square * (2.0f / 15 - 17.0f / 315 * square)));
        return fabsf(x) < 0.25f ? series : 1.0f - 2.0f / (1.0f + expf(2.0f * x));
    }
    if constexpr (KIND == CappedSwish) return LIMIT * activate<Tanh>(x / LIMIT) * logistic(x);
    if constexpr (KIND == Capped) return OF_UP * activate<Tanh>(x / OF_UP);
    // These comparisons keep a NaN.
    float capped = x > LIMIT ? LIMIT : x;
    if constexpr (KIND == ClampedSwish) return capped * logistic(SLOPE * capped);
    if constexpr (KIND == Clamped) return (x < -LIMIT ? -LIMIT : capped) + OF_UP;
    return x < 0.0f ? 0.0f : x * x;
}

template <Activation KIND> DEVICE float gated(float gate, float up) {
    return activate<KIND>(gate) * (KIND == ClampedSwish ? activate<Clamped>(up) : KIND == CappedSwish ? activate<Capped>(up) : up);
}

// What a row is multiplied by before it is rounded to int8.
DEVICE float int8_scale(float largest_magnitude) { return 127.0f / fmaxf(largest_magnitude, 1e-5f); }
