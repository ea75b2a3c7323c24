// Rotates `q` into `out`, rotates the keys into `keys`, and copies the values into `values`. Any of the three may be
// absent, and then has no heads, so this also serves the basic ops. A warp takes a head.

KERNEL(256) rope_append(Batch batch, NewKv incoming, const float* q, float* out, Store keys, Store values, u32 tokens,
                        u32 q_heads, u32 k_heads, u32 v_heads) {
    wait_for_inputs();
    u32 index = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    FOR_EACH_ROW(token, tokens) {
        // All the loads go before the stores, which the compiler must assume could overwrite them.
        auto copy = [&](const auto& from, auto store) {
            float elements[GROUPS];
            load_head(elements, from);
            UNROLL for (u32 i = 0; i < GROUPS; i++) store(i * WARP + threadIdx.x % WARP, elements[i]);
        };
        auto into = [&](Store store, u32 head, u32 heads) {
            u64 slot = slot_of(batch.table_of(token), batch.positions[token], head, heads);
            return [=](u32 at, float x) { store.write(slot, at, Encoded(x)); };
        };
        if (u32 head = index; head < q_heads) {
            copy(query_head(incoming, q, token, head, q_heads), [&](u32 at, float x) {
                if (at < HEAD_DIM) out[(token * q_heads + head) * HEAD_DIM + at] = x;
            });
        } else if (head -= q_heads; head < k_heads) {
            copy(key_head(incoming, token, head, k_heads), into(keys, head, k_heads));
        } else if (head -= k_heads; head < v_heads) {
            copy(value_head(incoming, token, head, v_heads), into(values, head, v_heads));
        }
    }
}
