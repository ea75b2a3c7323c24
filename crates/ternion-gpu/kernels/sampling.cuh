// What the sampling kernels share: the noise, and ways to rank logits without sorting them. Defines: NO_TOKEN.

constexpr u32 THREADS = 1024;

// Visits this thread's share of a row. One block has to hide the whole latency of L2, so many loads go at once.
template <class Visit> DEVICE void for_each_logit(const float* logits, u32 vocabulary, Visit visit) {
    constexpr u32 LOADS = 8;
    for (u32 first = threadIdx.x; first < vocabulary; first += LOADS * THREADS) {
        float loaded[LOADS];
        UNROLL for (u32 i = 0; i < LOADS; i++) loaded[i] = logits[least_of(first + i * THREADS, vocabulary - 1)];
        UNROLL for (u32 i = 0; i < LOADS; i++) if (first + i * THREADS < vocabulary) visit(first + i * THREADS, loaded[i]);
    }
}

struct Settings {
    float temperature;
    u32 top_k;
    float top_p;
    float min_p;
    u32 seed[2];
    u32 position;

    __device__ bool has_top_k(u32 vocabulary) const { return top_k > 0 && top_k < vocabulary; }
};

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// The same numbers as `SamplingRow` gives.
struct Noise {
    u32 first, second;

    __device__ Noise(const Settings& settings)
        : first(mix(mix(settings.seed[0] ^ 0x9e3779b9u) + settings.position)), second(mix(mix(settings.seed[1] ^ 0x85ebca6bu) + first)) {}

    __device__ float uniform(u32 token) const {
        return fminf(((float)mix(mix(token ^ first) + second) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    }

    __device__ float gumbel(u32 token) const { return -logf(-log1pf(-uniform(token))); }
};

// The inverse of `key_of`.
DEVICE float float_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// A value and its token as one number, which is larger for a larger value, and then for an earlier token.
DEVICE u64 rank_of(float value, u32 token) { return (u64)key_of(value) << 32 | ~token; }

struct Higher { __device__ u64 operator()(u64 a, u64 b) const { return a > b ? a : b; } };

// What a rank stands for. An infinite value has NO_TOKEN.
struct Best {
    float value;
    u32 token;

    __device__ Best(u64 rank) : value(float_of(rank >> 32)), token(isinf(value) ? NO_TOKEN : ~(u32)rank) {}
};

// The highest rank among `count` tokens from `first` on. A NaN counts as infinite.
DEVICE u64 highest_rank(const float* logits, u32 first, u32 count) {
    constexpr u32 LOADS = 32;
    float largest = MINUS_INFINITY;
    u32 best = 0;
    bool has_nan = false;
    auto consider = [&](u32 token, float logit) {
        has_nan |= logit != logit;
        if (logit > largest) largest = logit, best = token;
    };
    // Whole batches need no bounds, so their loads share one address and many more fit in registers.
    for (; count >= LOADS * THREADS; first += LOADS * THREADS, count -= LOADS * THREADS) {
        const float* mine = logits + first + threadIdx.x;
        float loaded[LOADS];
        UNROLL for (u32 i = 0; i < LOADS; i++) loaded[i] = mine[i * THREADS];
        UNROLL for (u32 i = 0; i < LOADS; i++) consider(first + threadIdx.x + i * THREADS, loaded[i]);
    }
    for_each_logit(logits + first, count, [&](u32 at, float logit) { consider(first + at, logit); });
    return block_reduce(rank_of(has_nan ? -MINUS_INFINITY : largest, best), 0ull, Higher());
}

DEVICE Best largest_of(const float* logits, u32 vocabulary) { return highest_rank(logits, 0, vocabulary); }

// Sums of weights by one byte of their logits' keys.
struct Histogram {
    // Each lane has its own column, since most logits share their first byte.
    u32 columns[256][WARP], carries[256];
    u64 of_digit[256], of_sixteen[16], found_rest;
    u32 found_key;
};

// Not within a template, each instance of which would have its own.
DEVICE Histogram& shared_histogram() {
    __shared__ Histogram histogram;
    return histogram;
}

// The least logit for which the larger ones weigh less than `wanted(total weight)`, which is from one to that total.
// `for_each` visits this thread's logits. The answer is found a byte of its key at a time. Weights are integers, so
// the order of the additions does not matter.
template <class ForEach, class Weight, class Wanted> DEVICE float least_kept(ForEach for_each, Weight weight, Wanted wanted) {
    Histogram& sums = shared_histogram();
    u32 prefix = 0, digit = threadIdx.x;
    u64 rest = 0;
    _Pragma("unroll 1") for (int shift = 24; shift >= 0; shift -= 8) {
        for (u32 at = threadIdx.x; at < 256 * WARP; at += THREADS) sums.columns[at / WARP][at % WARP] = 0;
        if (digit < 256) sums.carries[digit] = 0;
        __syncthreads();
        for_each([&](u32, float logit) {
            u32 key = key_of(logit) >> shift;
            if (key >> 8 != prefix) return;
            u32 added = weight(logit);
            if (added && atomicAdd(&sums.columns[key & 255][threadIdx.x % WARP], added) > ~added) atomicAdd(&sums.carries[key & 255], 1u);
        });
        __syncthreads();
        if (digit < 256) {
            u64 sum = (u64)sums.carries[digit] << 32;
            _Pragma("unroll 8") for (u32 column = 0; column < WARP; column++) sum += sums.columns[digit][(column + digit) % WARP];
            sums.of_digit[digit] = sum;
            sum = warp_reduce<16>(sum, Sum());
            if (digit % 16 == 0) sums.of_sixteen[digit / 16] = sum;
        }
        __syncthreads();
        if (digit < 256) {
            u64 above = 0, total = 0;
            _Pragma("unroll 4") for (u32 other = 0; other < 16; other++) {
                total += sums.of_sixteen[other];
                if (other > digit / 16) above += sums.of_sixteen[other];
                if (other > digit % 16) above += sums.of_digit[digit / 16 * 16 + other];
            }
            if (shift == 24) rest = wanted(total);
            if (above < rest && rest <= above + sums.of_digit[digit]) {
                sums.found_key = prefix << 8 | digit;
                sums.found_rest = rest - above;
            }
        }
        __syncthreads();
        prefix = sums.found_key;
        rest = sums.found_rest;
    }
    return float_of(prefix);
}

// `for_each` visits at least `k` logits, over the whole block.
template <class ForEach> DEVICE float kth_largest(ForEach for_each, u32 k) {
    return least_kept(for_each, [](float) { return 1u; }, [&](u64) { return (u64)k; });
}

// The tokens that are still in the running. At first only min-p rules any out.
struct Kept {
    float largest, temperature, least_logit, least_scaled;

    __device__ Kept(const Settings& settings, float largest)
        : largest(largest), temperature(settings.temperature), least_logit(MINUS_INFINITY), least_scaled(logf(settings.min_p)) {}

    // Leaves exactly what top-k and top-p keep too. The whole block calls it.
    __device__ void select(const float* logits, u32 vocabulary, const Settings& settings) {
        auto for_each = [&](auto visit) { for_each_logit(logits, vocabulary, visit); };
        least_logit = settings.has_top_k(vocabulary) ? kth_largest(for_each, settings.top_k) : MINUS_INFINITY;
        if (settings.top_p >= 1.0f) return;
        auto mass = [&](float logit) { return logit < least_logit ? 0u : __float2uint_rn(expf((logit - largest) / temperature) * 0x1p31f); };
        least_logit = least_kept(for_each, mass, [&](u64 total) { return (u64)fmax(1.0, ceil((double)settings.top_p * total)); });
    }

    // Minus infinity for a token that is not kept.
    __device__ float scaled(float logit) const {
        if (logit < least_logit) return MINUS_INFINITY;
        float result = (logit - largest) / temperature;
        return result < least_scaled ? MINUS_INFINITY : result;
    }
};
