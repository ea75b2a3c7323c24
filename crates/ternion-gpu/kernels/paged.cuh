// Where positions lie in the paged KV cache, and which of them a token attends to.
// Defines: BLOCK_TOKENS; WINDOW and SOFT_CAP, which are zero if there is none; TWO_WAY, if tokens have horizons; SINKS;
// BIAS_ENTRIES, those of a relative bias for each head, or zero, with BIAS_OWN and BIAS_STRIDE as in `BiasLayout`; SELECTED, the
// groups that each token lists, or zero, and SELECTED_SIZE, the positions in one.

// What a token at `position` adds to the score of `key`, in base two, given the entries of its head.
DEVICE float bias_at(const float* entries, u32 position, u32 key) {
    return entries[least_of(greatest_of(key + BIAS_OWN, position) - position, BIAS_ENTRIES - 1)] * LOG2_E;
}

// Attention counts the positions of a token's `selected` groups as if they had no gaps. This is where one really is.
DEVICE u32 true_position(const u32* selected, u32 counted) {
    return SELECTED > 0 ? selected[counted / SELECTED_SIZE] * SELECTED_SIZE + counted % SELECTED_SIZE : counted;
}

struct Batch {
    const u32* positions;
    const u32* table_starts;
    const uint2* spans;
    const u32* tables;
    const u32* horizons;
    const float* relative_bias;
    const u32* selected;

    __device__ const u32* table_of(u64 token) const { return tables + table_starts[token]; }

    // The last position that a token attends to.
    __device__ u32 newest_seen(u64 token) const {
        if (SELECTED > 0) return least_of(positions[token], (SELECTED - 1) * SELECTED_SIZE + (positions[token] + 1) % SELECTED_SIZE - 1);
        if (!TWO_WAY) return positions[token];
        return WINDOW > 0 ? least_of(horizons[token], positions[token] + WINDOW - 1) : horizons[token];
    }

    __device__ const float* biases_of(u64 token, u32 head) const { return relative_bias + token * BIAS_STRIDE + head * BIAS_ENTRIES; }
    __device__ const u32* selected_by(u64 token) const { return selected + token * SELECTED; }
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
