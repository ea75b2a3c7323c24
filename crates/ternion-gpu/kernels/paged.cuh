// The paged KV cache. Defines: BLOCK_TOKENS, HEAD_DIM, and WINDOW, which is zero if there is none.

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

// The first position that a token attends to.
DEVICE u32 oldest_seen(u32 position) { return WINDOW > 0 && position >= WINDOW ? position - WINDOW + 1 : 0; }

// Below any real score, and finite, so that a softmax that has seen no key yet fades to zero rather than to NaN.
constexpr float NO_SCORE = -1e30f;
