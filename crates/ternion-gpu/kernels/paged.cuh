// The paged KV cache, and RoPE on the way into it. Defines: BLOCK_TOKENS, HEAD_DIM.

struct Batch {
    const u32* positions;
    const u32* table_starts;
    const uint2* spans;
    const u32* tables;

    __device__ const u32* table_of(u64 token) const { return tables + table_starts[token]; }
};

// Where a head of one position starts in the keys or the values, which are [block][head][BLOCK_TOKENS][HEAD_DIM].
DEVICE u64 slot_of(const u32* table, u32 position, u32 head, u32 heads) {
    return (((u64)table[position / BLOCK_TOKENS] * heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS) * HEAD_DIM;
}

// Element `at` of a rotated head. `rotation` is the token's cosines and then its sines.
DEVICE float rotated(const float* head, const float* rotation, u32 at) {
    constexpr u32 HALF = HEAD_DIM / 2;
    float partner = at < HALF ? -head[at + HALF] : head[at - HALF];
    return head[at] * rotation[at % HALF] + partner * rotation[HALF + at % HALF];
}
