// Attention for any shape. A warp takes one head of one token, and walks its context with a running softmax.

KERNEL(WARP) attention_plain(Batch batch, const float* q, const f16* keys, const f16* values, float* out, u32 tokens,
                             u32 heads, u32 kv_heads, float scale) {
    wait_for_inputs();
    constexpr u32 PER_LANE = div_ceil(HEAD_DIM, WARP);
    FOR_EACH_ROW(index, (u64)tokens * heads) {
        u64 token = index / heads;
        u32 kv_head = index % heads / (heads / kv_heads);
        float largest = MINUS_INFINITY, total = 0.0f, sums[PER_LANE] = {};
        for (u32 position = oldest_seen(batch.positions[token]); position <= batch.positions[token]; position++) {
            u64 slot = slot_of(batch.table_of(token), position, kv_head, kv_heads);
            float score = 0.0f;
            for (u32 at = threadIdx.x; at < HEAD_DIM; at += WARP) score += q[index * HEAD_DIM + at] * to_float(keys[slot + at]);
            score = warp_reduce(score, Sum()) * scale;
            float raised = fmaxf(largest, score), fade = expf(largest - raised), share = expf(score - raised);
            largest = raised;
            total = total * fade + share;
            UNROLL for (u32 i = 0; i < PER_LANE; i++) {
                u32 at = i * WARP + threadIdx.x;
                if (at < HEAD_DIM) sums[i] = sums[i] * fade + share * to_float(values[slot + at]);
            }
        }
        UNROLL for (u32 i = 0; i < PER_LANE; i++) {
            u32 at = i * WARP + threadIdx.x;
            if (at < HEAD_DIM) out[index * HEAD_DIM + at] = sums[i] / total;
        }
    }
}
