// Causal convolutions. A thread takes one channel of one sequence. Defines: CHANNELS, TAPS, TILE_TOKENS, HAS_SILU.

constexpr u32 THREADS = 128, KEPT = TAPS - 1;
constexpr u32 CHANNEL_BLOCKS = div_ceil(CHANNELS, THREADS);

// Element `at` of the channel's kept inputs followed by its new ones.
DEVICE float history(const Sequence& sequence, const float* x, u32 channel, u32 at) {
    if (at >= KEPT) return x[(u64)(sequence.first_token + at - KEPT) * CHANNELS + channel];
    return sequence.before ? sequence.before[at * CHANNELS + channel] : 0.0f;
}

KERNEL(THREADS) convolution_plain(State state, const float* x, const float* weights, const float* bias, float* out, u32 sequences) {
    wait_for_inputs();
    u32 channel = blockIdx.x * THREADS + threadIdx.x;
    if (channel >= CHANNELS) return;
    FOR_EACH_LEAD(lead, state, sequences) for (u64 index = lead, end = state.end_of_run(lead, sequences); index < end; index++) {
        Sequence sequence = state[index];
        for (u32 token = 0; token < sequence.tokens; token++) {
            float sum = bias ? bias[channel] : 0.0f;
            for (u32 tap = 0; tap < TAPS; tap++) sum += weights[tap * CHANNELS + channel] * history(sequence, x, channel, token + tap);
            out[(u64)(sequence.first_token + token) * CHANNELS + channel] = sum;
        }
        // Each element comes from a later one, so this is safe in place.
        for (u32 at = 0; at < KEPT; at++) sequence.after[at * CHANNELS + channel] = history(sequence, x, channel, sequence.tokens + at);
    }
}

// A run of sequences that have one token each and continue one another, as a draft's do. The state stays in registers, and the
// loads of STEP_TOKENS of them go together. `finish(token, inputs)` stores a result.
template <class Finish> DEVICE void convolve_singles(const State& state, u64 lead, u32 sequences, const float* x, u32 channel, Finish finish) {
    constexpr u32 STEP_TOKENS = least_of(TILE_TOKENS, 4);
    // The state and its slots were written before this step began.
    float inputs[KEPT + STEP_TOKENS];
    UNROLL for (u32 at = 0; at < KEPT; at++) inputs[at] = history(state[lead], x, channel, at);
    for (u64 first = lead, end = state.end_of_run(lead, sequences); first < end; first += STEP_TOKENS) {
        Sequence of_step[STEP_TOKENS];
        UNROLL for (u32 i = 0; i < STEP_TOKENS; i++) of_step[i] = state[first + i < end ? first + i : first];
        wait_for_inputs();
        UNROLL for (u32 i = 0; i < STEP_TOKENS; i++) inputs[KEPT + i] = history(of_step[i], x, channel, KEPT);
        UNROLL for (u32 i = 0; i < STEP_TOKENS; i++) {
            if (first + i >= end) break;
            finish(of_step[i].first_token, inputs + i);
            UNROLL for (u32 at = 0; at < KEPT; at++) of_step[i].after[at * CHANNELS + channel] = inputs[i + 1 + at];
        }
        UNROLL for (u32 at = 0; at < KEPT; at++) inputs[at] = inputs[STEP_TOKENS + at];
    }
}

// With any SiLU, and with a sequence's tiles of tokens spread over the blocks. Only the first tile reaches back into the
// state, so its thread is the one to replace that.
KERNEL(THREADS) convolution(State state, const float* x, const float* weights, const float* bias, float* out, u32 sequences) {
    u32 channel = least_of(blockIdx.x % CHANNEL_BLOCKS * THREADS + threadIdx.x, CHANNELS - 1);
    float taps[TAPS], start = bias ? bias[channel] : 0.0f;
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) taps[tap] = weights[tap * CHANNELS + channel];
    if (blockIdx.x % CHANNEL_BLOCKS * THREADS + threadIdx.x >= CHANNELS) return;
    auto finish = [&](u64 token, const float* inputs) {
        float sum = start;
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) sum += taps[tap] * inputs[tap];
        out[token * CHANNELS + channel] = HAS_SILU ? activate<Silu>(sum) : sum;
    };
    FOR_EACH_LEAD(lead, state, sequences) {
        Sequence sequence = state[lead];
        if (sequence.tokens == 1) {
            if (blockIdx.x < CHANNEL_BLOCKS) convolve_singles(state, lead, sequences, x, channel, finish);
            continue;
        }
        wait_for_inputs();
        for (u32 first = blockIdx.x / CHANNEL_BLOCKS * TILE_TOKENS; first < sequence.tokens; first += gridDim.x / CHANNEL_BLOCKS * TILE_TOKENS) {
            float inputs[KEPT + TILE_TOKENS], kept[KEPT];
            UNROLL for (u32 at = 0; at < KEPT + TILE_TOKENS; at++) {
                inputs[at] = first + at < KEPT + sequence.tokens ? history(sequence, x, channel, first + at) : 0.0f;
            }
            if (first == 0) {
                UNROLL for (u32 at = 0; at < KEPT; at++) kept[at] = history(sequence, x, channel, sequence.tokens + at);
                UNROLL for (u32 at = 0; at < KEPT; at++) sequence.after[at * CHANNELS + channel] = kept[at];
            }
            UNROLL for (u32 token = 0; token < TILE_TOKENS; token++) {
                if (first + token >= sequence.tokens) break;
                finish(sequence.first_token + first + token, inputs + token);
            }
        }
    }
}
