// From logits to tokens and scores. A block takes a row, and nothing is sorted. Defines: NO_TOKEN.

constexpr u32 THREADS = 1024;

// Visits this thread's share of a row. One block has to hide the whole latency of L2, so many loads go at once.
template <u32 LOADS, class Visit> DEVICE void for_each_logit(const float* logits, u32 vocabulary, Visit visit) {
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
};

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// The same numbers as `SamplingRow::gumbel`.
DEVICE float gumbel(const Settings& settings, u32 token) {
    u32 first = mix(mix(settings.seed[0] ^ 0x9e3779b9u) + settings.position);
    u32 second = mix(mix(settings.seed[1] ^ 0x85ebca6bu) + first);
    float uniform = fminf(((float)mix(mix(token ^ first) + second) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    return -logf(-log1pf(-uniform));
}

DEVICE float float_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

struct Best {
    float value;
    u32 token;
};

// The first token with the largest score, or NO_TOKEN if any score is NaN or the largest is infinite.
template <u32 LOADS, class Score> DEVICE Best best_of(const float* logits, u32 vocabulary, Score score) {
    Best mine = {MINUS_INFINITY, NO_TOKEN};
    bool has_nan = false;
    for_each_logit<LOADS>(logits, vocabulary, [&](u32 token, float logit) {
        float value = score(token, logit);
        has_nan |= value != value;
        if (value > mine.value) mine = {value, token};
    });
    u64 ranked = (u64)key_of(has_nan ? -MINUS_INFINITY : mine.value) << 32 | ~mine.token;
    ranked = block_reduce(ranked, 0ull, [](u64 a, u64 b) { return a > b ? a : b; });
    float value = float_of(ranked >> 32);
    return {value, isinf(value) ? NO_TOKEN : ~(u32)ranked};
}

DEVICE Best largest_of(const float* logits, u32 vocabulary) {
    return best_of<32>(logits, vocabulary, [](u32, float logit) { return logit; });
}

// The least logit for which the larger ones weigh less than `wanted(total weight)`, which is from one to that total.
// It is found a byte of its key at a time. Weights are integers, so the order of the additions does not matter.
template <class Weight, class Wanted> DEVICE float least_kept(const float* logits, u32 vocabulary, Weight weight, Wanted wanted,
                                                              u32 (*histogram)[WARP]) {
    __shared__ u32 carries[256], found_key;
    __shared__ u64 of_digit[256], found_rest;
    u32 prefix = 0, digit = threadIdx.x;
    u64 rest = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (u32 at = threadIdx.x; at < 256 * WARP; at += THREADS) histogram[at / WARP][at % WARP] = 0;
        if (digit < 256) carries[digit] = 0;
        __syncthreads();
        for_each_logit<8>(logits, vocabulary, [&](u32, float logit) {
            u32 key = key_of(logit) >> shift;
            if (key >> 8 != prefix) return;
            // Each lane has its own column, since most logits share their first byte.
            u32 added = weight(logit);
            if (added && atomicAdd(&histogram[key & 255][threadIdx.x % WARP], added) > ~added) atomicAdd(&carries[key & 255], 1u);
        });
        __syncthreads();
        if (digit < 256) {
            u64 sum = (u64)carries[digit] << 32;
            for (u32 column = 0; column < WARP; column++) sum += histogram[digit][(column + digit) % WARP];
            of_digit[digit] = sum;
        }
        __syncthreads();
        if (digit < 256) {
            u64 above = 0, total = 0;
            for (u32 other = 0; other < 256; other++) {
                total += of_digit[other];
                if (other > digit) above += of_digit[other];
            }
            if (shift == 24) rest = wanted(total);
            if (above < rest && rest <= above + of_digit[digit]) {
                found_key = prefix << 8 | digit;
                found_rest = rest - above;
            }
        }
        __syncthreads();
        prefix = found_key;
        rest = found_rest;
    }
    return float_of(prefix);
}

// What a row's settings keep.
struct Kept {
    float largest, temperature, least_logit, least_scaled;

    __device__ Kept(const float* logits, u32 vocabulary, const Settings& settings, float largest)
        : largest(largest), temperature(settings.temperature), least_logit(MINUS_INFINITY), least_scaled(MINUS_INFINITY) {
        __shared__ u32 histogram[256][WARP];
        if (settings.top_k > 0 && settings.top_k < vocabulary) {
            least_logit = least_kept(logits, vocabulary, [](float) { return 1u; }, [&](u64) { return (u64)settings.top_k; }, histogram);
        }
        if (settings.top_p < 1.0f) {
            auto mass = [&](float logit) { return logit < least_logit ? 0u : __float2uint_rn(expf(scaled(logit)) * 0x1p31f); };
            auto wanted = [&](u64 total) { return (u64)fmax(1.0, ceil((double)settings.top_p * total)); };
            least_logit = least_kept(logits, vocabulary, mass, wanted, histogram);
        }
        least_scaled = logf(settings.min_p);
    }

    // Minus infinity for a token that is not kept.
    __device__ float scaled(float logit) const {
        if (logit < least_logit) return MINUS_INFINITY;
        float result = (logit - largest) / temperature;
        return result < least_scaled ? MINUS_INFINITY : result;
    }
};

// Without `settings` this is argmax.
KERNEL(THREADS) sample(const float* all_logits, const Settings* all_settings, u32* out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        const float* logits = all_logits + row * vocabulary;
        Settings settings = all_settings ? all_settings[row] : Settings{};
        Best best = largest_of(logits, vocabulary);
        if (settings.temperature != 0.0f && best.token != NO_TOKEN) {
            Kept kept(logits, vocabulary, settings, best.value);
            best = best_of<8>(logits, vocabulary, [&](u32 token, float logit) {
                float scaled = kept.scaled(logit);
                // The noise spans less than 26, so a token further behind than that cannot win.
                return scaled < -26.0f ? MINUS_INFINITY : scaled + gumbel(settings, token);
            });
        }
        if (threadIdx.x == 0) out[row] = best.token;
    }
}

KERNEL(THREADS) filter(const float* all_logits, const Settings* all_settings, float* all_out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        const float* logits = all_logits + row * vocabulary;
        float* out = all_out + row * vocabulary;
        Settings settings = all_settings[row];
        Best best = largest_of(logits, vocabulary);
        if (settings.temperature == 0.0f || best.token == NO_TOKEN) {
            bool greedy = settings.temperature == 0.0f;
            for_each_logit<8>(logits, vocabulary, [&](u32 token, float logit) { out[token] = greedy ? logit : QUIET_NAN; });
            continue;
        }
        Kept kept(logits, vocabulary, settings, best.value);
        for_each_logit<8>(logits, vocabulary, [&](u32 token, float logit) { out[token] = kept.scaled(logit); });
    }
}

KERNEL(THREADS) add_gumbel(const float* x, const Settings* all_settings, float* out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        Settings settings = all_settings[row];
        for (u32 token = threadIdx.x; token < vocabulary; token += THREADS) {
            u64 at = row * vocabulary + token;
            out[at] = settings.temperature == 0.0f ? x[at] : x[at] + gumbel(settings, token);
        }
    }
}

KERNEL(THREADS) log_prob(const float* all_logits, const u32* targets, float* out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        const float* logits = all_logits + row * vocabulary;
        float largest = largest_of(logits, vocabulary).value, total = 0.0f;
        for_each_logit<8>(logits, vocabulary, [&](u32, float logit) { total += expf(logit - largest); });
        total = block_reduce(total, 0.0f, Sum());
        if (threadIdx.x == 0) out[row] = logits[targets[row]] - largest - logf(total);
    }
}
