// Rotary position embeddings, and appending to the cache.

KERNEL(256) rotations(const u32* positions, const float* frequencies, float* out, u32 tokens) {
    wait_for_inputs();
    constexpr u32 HALF = HEAD_DIM / 2;
    FOR_EACH_ELEMENT(at, (u64)tokens * HALF) {
        float* cosine = out + at / HALF * HEAD_DIM + at % HALF;
        sincosf(__fmul_rn(positions[at / HALF], frequencies[at % HALF]), cosine + HALF, cosine);
    }
}

// Rotates `q` into `out`, rotates `k` into `keys`, and copies `v` into `values`. Any of the three may be absent, and
// then has no heads, so this also serves the basic ops.
KERNEL(256) rope_append(Batch batch, const float* q, const float* k, const float* v, const float* rotations, float* out,
                        f16* keys, f16* values, u32 tokens, u32 q_heads, u32 k_heads, u32 v_heads) {
    wait_for_inputs();
    FOR_EACH_ROW(token, tokens) {
        const float* rotation = rotations + token * HEAD_DIM;
        u32 width = (q_heads + k_heads + v_heads) * HEAD_DIM;
        for (u32 col = blockIdx.y * blockDim.x + threadIdx.x; col < width; col += gridDim.y * blockDim.x) {
            u32 head = col / HEAD_DIM, at = col % HEAD_DIM;
            auto slot = [&](u32 heads) { return slot_of(batch.table_of(token), batch.positions[token], head, heads) + at; };
            auto start = [&](u32 heads) { return (token * heads + head) * HEAD_DIM; };
            if (head < q_heads) {
                out[start(q_heads) + at] = rotated(q + start(q_heads), rotation, at);
            } else if (head < q_heads + k_heads) {
                head -= q_heads;
                keys[slot(k_heads)] = saturate_to_f16(rotated(k + start(k_heads), rotation, at));
            } else {
                head -= q_heads + k_heads;
                values[slot(v_heads)] = saturate_to_f16(v[start(v_heads) + at]);
            }
        }
    }
}
