// Where positions lie in the paged KV cache, and which of them a token attends to.
// Defines: BLOCK_TOKENS; WINDOW and SOFT_CAP, which are zero if there is none; TWO_WAY, if tokens have horizons; SINKS;
// BIAS_ENTRIES, those of a relative bias for each head, or zero.

struct Batch {
    const u32* positions;
    const u32* table_starts;
    const uint2* spans;
    const u32* tables;
    const u32* horizons;
    const float* relative_bias;

    __device__ const u32* table_of(u64 token) const { return tables + table_starts[token]; }

    // The last position that a token attends to.
    __device__ u32 newest_seen(u64 token) const {
        if (!TWO_WAY) return positions[token];
        return WINDOW > 0 ? least_of(horizons[token], positions[token] + WINDOW - 1) : horizons[token];
    }

    // What a token at `position` adds to the score of `key`, in base two.
    __device__ float bias(u32 head, u32 position, u32 key) const {
        u32 entry = least_of(greatest_of(key + BIAS_ENTRIES / 2, position) - position, BIAS_ENTRIES - 1);
        return relative_bias[head * BIAS_ENTRIES + entry] * LOG2_E;
    }
};

// A slot holds one head of one position. They lie as [block][head][BLOCK_TOKENS].
DEVICE u64 slot_of(const u32* table, u32 position, u32 head, u32 heads) {
    return ((u64)table[position / BLOCK_TOKENS] * heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS;
}

// The first position that a token attends to.
DEVICE u32 oldest_seen(u32 position) { return WINDOW > 0 && position >= WINDOW ? position - WINDOW + 1 : 0; }

// Scores are in base two. This one is below any real score, and finite, so that a softmax that has seen no key yet fades
// to zero rather than to NaN.
constexpr float NO_SCORE = -1e30f;

DEVICE float soft_capped(float score) {
    constexpr float CAP = SOFT_CAP > 0.0f ? SOFT_CAP * LOG2_E : 1.0f;
    return SOFT_CAP > 0.0f ? CAP * activate<Tanh>(score * (1.0f / CAP)) : score;
}

// The total of a softmax whose weights are relative to `largest`, once the head's sink has joined it.
DEVICE float with_sink(float total, float largest, const float* sinks, u32 head) {
    return SINKS ? total + exp2f(sinks[head] * LOG2_E - largest) : total;
}
