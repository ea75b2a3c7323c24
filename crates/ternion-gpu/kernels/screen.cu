// The screened head. The *screen* is a copy of a dense head in affine codes of a byte, whose product gives an estimate of each logit.
// An estimate is off by at most its row's *doubt* times the norm of the input, by Cauchy-Schwarz. The lower bounds then set a *bar*,
// and the head itself is read only for the tokens whose upper bounds reach that. The others cannot be chosen, and are masked.
//
// The doubts follow the screen's last row. Defines: VOCABULARY; GROUP, the columns under a scale; SCREEN_ROW_BYTES; NO_MASK; and
// BLOCK_TOKENS, the most that a block of `screened_logits` takes.

constexpr u32 WARPS = THREADS / WARP, STEP_COLS = 8 * WARP;
constexpr u64 HEAD_ROW_BYTES = PADDED_COLS * sizeof(WEIGHT), DOUBTS_AT = VOCABULARY * SCREEN_ROW_BYTES;
// More than is lost of a norm when its squares underflow.
constexpr float LEAST_NORM = 1e-15f;
// Covers the rounding of a sum of squares, and of the few operations that make a bound.
constexpr float NORM_SLACK = 1.01f, SLACK = 0x1p-18f;

// A warp takes a row, and a lane eight columns at a step. The codes count from 128.
KERNEL(THREADS) make_screen(const char* head, char* screen) {
    wait_for_inputs();
    u32 lane = threadIdx.x % WARP, token = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (token >= VOCABULARY) return;
    char* row = screen + token * SCREEN_ROW_BYTES;
    // Sums of the squares of the errors, of the copy's weights, and of their scales.
    float errors = 0.0f, copies = 0.0f, scales = 0.0f;
    _Pragma("unroll 1") for (u32 first = 0; first < PADDED_COLS; first += STEP_COLS) {
        u32 col = first + 8 * lane, codes[2] = {};
        Octet<WEIGHT> weights = {};
        if (col < PADDED_COLS) weights.load(head + token * HEAD_ROW_BYTES, col);
        float largest = 0.0f;
        UNROLL for (u32 i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(weights[i]));
        // The scale is rounded up. Products take weights of up to 1,023, and beyond that the errors say what is lost.
        f16 stored = round_to_f16(fminf(warp_reduce<GROUP / 8>(largest, Max()) * (1.001f / 127) + 0x1p-24f, 7.5f));
        float scale = to_float(stored);
        UNROLL for (u32 i = 0; i < 8; i++) {
            int code = __float2int_rn(fminf(fmaxf(weights[i] / scale, -127.0f), 127.0f));
            float copy = code * scale;
            errors += (weights[i] - copy) * (weights[i] - copy), copies += copy * copy, scales += scale * scale;
            codes[i / 4] |= (u32)(code + 128) << i % 4 * 8;
        }
        if (col >= PADDED_COLS) continue;
        *(uint2*)(row + col) = {codes[0], codes[1]};
        if (col % GROUP == 0) ((u32*)(row + PADDED_COLS))[col / GROUP] = stored.bits | (u32)round_to_f16(-128.0f * scale).bits << 16;
    }
    auto norm = [](float squares) { return sqrtf(warp_reduce(squares, Sum())) + LEAST_NORM; };
    // A product may round its weights and its input to f16, by 2^-11 each. Or it rounds the input by 2^-12.5 of its norm, and
    // multiplies that by codes that count from zero. Each sum in f32 loses up to 2^-23 for each column.
    float rounding = (0x1p-10f + COLS * 0x1p-22f) * norm(copies) + 128 * 0x1p-12f * norm(scales);
    float doubt = NORM_SLACK * (norm(errors) * (1.0f + COLS * 0x1p-22f) + rounding);
    if (lane == 0) ((float*)(screen + DOUBTS_AT))[token] = doubt;
}

// How a row's settings choose among its tokens.
struct Contest {
    // It keeps so many tokens, or all if this is zero.
    u32 places;
    // Min-p keeps those this far below the best too.
    float margin;
    // With no filter, the best sum of a logit and so much of its noise wins.
    float temperature;
    Noise noise;

    __device__ Contest(const Settings& settings) : places(1), margin(0.0f), temperature(0.0f), noise(settings) {
        if (settings.temperature == 0.0f) return;
        if (settings.has_top_k(VOCABULARY)) places = settings.top_k <= THREADS ? settings.top_k : 0;
        else if (settings.top_p < 1.0f) places = 0;
        else if (settings.min_p > 0.0f) margin = -logf(settings.min_p) * settings.temperature;
        else temperature = settings.temperature;
    }

    __device__ float score(u32 token, float logit) const { return temperature > 0.0f ? logit + temperature * noise.gumbel(token) : logit; }

    // From the score that the last of its places is sure to have.
    __device__ float bar(float least) const { return least - margin - SLACK * (fabsf(least) + margin + 32 * temperature); }
};

// Turns the estimates into upper bounds, after penalties and masks, and leaves each row's bar. The grid is WARP blocks by the rows.
// Each warp has a *cell* of tokens, and the best k cells have k tokens that score at least as they do.
KERNEL(THREADS) bound_logits(float* all_logits, const char* screen, const float* x, const PenaltyRow* penalties, const TokenRecord* records,
                             const u32* sampled, const u32* choices, const u32* masks, const Settings* all_settings, float* all_lowers,
                             float* all_cells, float* bars, u32* arrivals, float multiplier) {
    constexpr u32 STRIDE = WARP * THREADS, LOADS = 4;
    wait_for_inputs();
    const u64 index = blockIdx.y;
    const u32 own = blockIdx.x * THREADS + threadIdx.x, choice = choices[index];
    const PenaltyRow row = penalties[index];
    const Contest contest(all_settings[index]);
    float *uppers = all_logits + index * VOCABULARY, *lowers = all_lowers + index * VOCABULARY, *cells = all_cells + index * THREADS;
    float squares = 0.0f;
    UNROLL for (u32 first = 0; first < COLS; first += 4 * THREADS) {
        Pack<float, 4> quad = load_pack<4, COLS>(x + index * COLS, first + 4 * threadIdx.x);
        UNROLL for (float element : quad.at) squares += element * element;
    }
    const float norm = NORM_SLACK * fabsf(multiplier) * (sqrtf(block_reduce(squares, 0.0f, Sum())) + LEAST_NORM);

    _Pragma("unroll 1") for (u32 first = own; first < VOCABULARY; first += LOADS * STRIDE) {
        float estimates[LOADS], doubts[LOADS];
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            u32 token = first + i * STRIDE < VOCABULARY ? first + i * STRIDE : first;
            estimates[i] = uppers[token], doubts[i] = ((const float*)(screen + DOUBTS_AT))[token];
        }
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            u32 token = first + i * STRIDE;
            if (token >= VOCABULARY) break;
            // After an overflow, the lower bound is NaN or minus infinity, and the upper one passes every bar.
            float doubt = doubts[i] * norm + SLACK * fabsf(estimates[i]);
            lowers[token] = estimates[i] - doubt, uppers[token] = estimates[i] + doubt;
        }
    }
    __syncthreads();  // Other threads have the penalties of this block's tokens.
    row.for_each(records, sampled, VOCABULARY, [&](TokenRecord record) {
        if (record.token % STRIDE / THREADS != blockIdx.x) return;
        lowers[record.token] = row.applied(lowers[record.token], record), uppers[record.token] = row.applied(uppers[record.token], record);
    });
    __syncthreads();

    float best = MINUS_INFINITY;
    _Pragma("unroll 4") for (u32 token = own; token < VOCABULARY; token += STRIDE) {
        bool is_allowed = choice == NO_MASK || masks[(u64)choice * div_ceil(VOCABULARY, 32) + token / 32] >> token % 32 & 1;
        if (is_allowed) best = fmaxf(best, contest.score(token, lowers[token]));
        else uppers[token] = MINUS_INFINITY;
    }
    best = warp_reduce(best, Max());
    if (threadIdx.x % WARP == 0) cells[own / WARP] = best;
    if (!arrives_last(arrivals + index, WARP)) return;
    float cell = cells[threadIdx.x], least = MINUS_INFINITY;
    if (contest.places == 1) least = block_reduce(cell, MINUS_INFINITY, Max());
    if (contest.places > 1) least = kth_largest([&](auto visit) { visit(0, cell); }, contest.places);
    if (threadIdx.x == 0) bars[index] = contest.bar(least);
}

// By a warp.
DEVICE float product_of(const char* row, const float* x) {
    u32 lane = threadIdx.x % WARP;
    for (u32 line = 128 * lane; line < HEAD_ROW_BYTES; line += 128 * WARP) prefetch(row + line);
    float sum = 0.0f;
    _Pragma("unroll 4") for (u32 col = 8 * lane; col < COLS; col += STEP_COLS) {
        Octet<WEIGHT> weights;
        weights.load(row, col);
        Pack<float, 8> inputs = *(const Pack<float, 8>*)(x + col);
        UNROLL for (u32 i = 0; i < 8; i++) sum += weights[i] * inputs.at[i];
    }
    return warp_reduce(sum, Sum());
}

// Leaves the logits that could be chosen, before their penalties. The grid's second axis is the rows. The blocks take runs of WARP
// tokens in turn, since likely tokens tend to have neighbouring ids.
KERNEL(THREADS) screened_logits(float* all_logits, const char* head, const float* bias, const float* x, const Settings* all_settings,
                                const float* bars, float multiplier) {
    __shared__ u32 wanted[BLOCK_TOKENS], count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    wait_for_inputs();
    const u64 index = blockIdx.y;
    const Contest contest(all_settings[index]);
    const float bar = bars[index];
    float* logits = all_logits + index * VOCABULARY;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    auto token_of = [&](u32 turn) { return turn * gridDim.x * THREADS + (warp * gridDim.x + blockIdx.x) * WARP + lane; };
    float uppers[BLOCK_TOKENS / THREADS];
    UNROLL for (u32 turn = 0; turn < BLOCK_TOKENS / THREADS; turn++) uppers[turn] = token_of(turn) < VOCABULARY ? logits[token_of(turn)] : 0.0f;
    UNROLL for (u32 turn = 0; turn < BLOCK_TOKENS / THREADS; turn++) {
        u32 token = token_of(turn);
        if (token >= VOCABULARY) break;
        if (uppers[turn] == MINUS_INFINITY || contest.score(token, uppers[turn]) < bar) logits[token] = MINUS_INFINITY;
        else wanted[atomicAdd(&count, 1u)] = token;
    }
    __syncthreads();
    _Pragma("unroll 1") for (u32 at = warp; at < count; at += WARPS) {
        u32 token = wanted[at];
        float logit = product_of(head + token * HEAD_ROW_BYTES, x + index * COLS) * multiplier + (bias ? bias[token] : 0.0f);
        if (lane == 0) logits[token] = logit;
    }
}
