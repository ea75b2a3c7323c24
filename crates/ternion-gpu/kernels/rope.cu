// Rotates `q` into `out`, rotates the keys into `keys`, and copies the values into `values`. Any of the three may be
// absent, and then has no heads, so this also serves the basic ops. A warp takes HEADS_EACH heads of one of them.

KERNEL(256) rope_append(Batch batch, NewKv incoming, const float* q, float* out, Store keys, Store values, u32 tokens,
                        u32 q_heads, u32 k_heads, u32 v_heads) {
    wait_for_inputs();
    u32 q_jobs = div_ceil(q_heads, HEADS_EACH), k_jobs = div_ceil(k_heads, HEADS_EACH), jobs = q_jobs + k_jobs + div_ceil(v_heads, HEADS_EACH);
    FOR_EACH_ELEMENT(thread, (u64)tokens * jobs * WARP) {
        u64 token = thread / WARP / jobs;
        // All the loads go before the stores, which the compiler must assume could overwrite them.
        auto copy = [&](u32 job, u32 heads, auto from, auto into) {
            float elements[HEADS_EACH][GROUPS];
            UNROLL for (u32 n = 0; n < HEADS_EACH; n++) load_head(elements[n], from(least_of(job * HEADS_EACH + n, heads - 1)));
            auto store = into();
            UNROLL for (u32 n = 0; n < HEADS_EACH; n++) {
                if (job * HEADS_EACH + n < heads) UNROLL for (u32 i = 0; i < GROUPS; i++) store(job * HEADS_EACH + n, i * WARP + threadIdx.x % WARP, elements[n][i]);
            }
        };
        auto into_cache = [&](Store store, u32 heads) {
            u64 first_slot = slot_of(batch.table_of(token), batch.positions[token], 0, heads);
            return [=](u32 head, u32 at, float x) { store.write(first_slot + head * BLOCK_TOKENS, at, Encoded(x)); };
        };
        if (u32 job = thread / WARP - token * jobs; job < q_jobs) {
            auto store = [&](u32 head, u32 at, float x) { if (at < HEAD_DIM) out[(token * q_heads + head) * HEAD_DIM + at] = x; };
            copy(job, q_heads, [&](u32 head) { return query_head(incoming, q, token, head, q_heads); }, [&] { return store; });
        } else if (job -= q_jobs; job < k_jobs) {
            copy(job, k_heads, [&](u32 head) { return key_head(incoming, token, head, k_heads); }, [&] { return into_cache(keys, k_heads); });
        } else {
            copy(job - k_jobs, v_heads, [&](u32 head) { return value_head(incoming, token, head, v_heads); }, [&] { return into_cache(values, v_heads); });
        }
    }
}
