// Attention for any shape. A warp takes one head of one token, and walks its context with a running softmax.
// Defines: VALUE_DIM.

KERNEL(WARP) attention_plain(Batch batch, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out, u32 tokens,
                             u32 heads, u32 kv_heads, float scale) {
    wait_for_inputs();
    constexpr u32 PER_LANE = div_ceil(VALUE_DIM, WARP);
    FOR_EACH_ROW(index, (u64)tokens * heads) {
        u64 token = index / heads;
        u32 head = index % heads, kv_head = head / (heads / kv_heads);
        float largest = NO_SCORE, total = 0.0f, sums[PER_LANE] = {};
        for (u32 position = oldest_seen(batch.positions[token]); position <= batch.newest_seen(token); position++) {
            u64 slot = slot_of(batch.table_of(token), true_position(batch.selected_by(token), position), kv_head, kv_heads);
            float score = 0.0f;
            for (u32 at = threadIdx.x; at < HEAD_DIM; at += WARP) score += q[index * HEAD_DIM + at] * keys.at<HEAD_DIM>(slot, at);
            score = soft_capped(warp_reduce(score, Sum()) * (scale * LOG2_E));
            if (BIAS_ENTRIES > 0) score += bias_at(batch.biases_of(token, head), batch.positions[token], position);
            float raised = fmaxf(largest, score), fade = exp2f(largest - raised), share = exp2f(score - raised);
            largest = raised;
            total = total * fade + share;
            UNROLL for (u32 i = 0; i < PER_LANE; i++) {
                u32 at = i * WARP + threadIdx.x;
                if (at < VALUE_DIM) sums[i] = sums[i] * fade + share * values.at<VALUE_DIM>(slot, at);
            }
        }
        total = with_sink(total, largest, sinks, head);
        UNROLL for (u32 i = 0; i < PER_LANE; i++) {
            u32 at = i * WARP + threadIdx.x;
            if (at < VALUE_DIM) out[index * VALUE_DIM + at] = round_to<OUTPUT>(sums[i] / total);
        }
    }
}
