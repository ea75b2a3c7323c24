// Prefill attention on Hopper's instructions. The values of one step are multiplied while the softmax of the next is
// taken, so they are fetched a step behind their keys. HEAD_DIM is 64 or 128.

KERNEL(THREADS) attention_warpgroup(Batch batch, const float* q, Store keys, Store values, const float* sinks, float* out,
                                    u32 singles, u32 sequences, u32 heads, u32 kv_heads, float scale) {
    const Stages stages;
    wait_for_inputs();
    const PrefillTile tile = locate_prefill(batch, singles, sequences, heads, kv_heads);
    if (tile.tokens == 0) return;
    u32 first_step = oldest_seen(tile.first_position) / TILE_KEYS, end = div_ceil(tile.length, TILE_KEYS);
    fetch_tile(stages.keys(first_step), keys, tile, kv_heads, first_step * TILE_KEYS);
    end_copy_group();

    Softmax softmax = {batch, tile, heads};
    u32 query[HEAD_DIM / 16][4];
    softmax.load_queries(query, q, scale);
    Scores scores;
    Shares shares;
    float fades[2];

    auto await_stage = [&](u32 step, bool has_keys, bool has_values) {
        wait_for_copies<0>();
        if (has_keys) widen_tile(stages.keys(step));
        if (has_values) widen_tile(stages.values(step - 1));
        publish_copies();
        __syncthreads();  // What this step multiplies has arrived for everyone, and the rest is free to be refilled.
    };
    auto fetch_next = [&](u32 step) {
        if (step + 1 < end) fetch_tile(stages.keys(step + 1), keys, tile, kv_heads, (step + 1) * TILE_KEYS);
        fetch_tile(stages.values(step), values, tile, kv_heads, step * TILE_KEYS);
        end_copy_group();
    };
    auto start_scores = [&](u32 step) {
        UNROLL for (u32 i = 0; i < TILE_KEYS / 2; i++) scores[i / 4][i % 4] = 0.0f;
        hold(scores), hold(query);
        begin_products();
        UNROLL for (u32 d = 0; d < HEAD_DIM / 16; d++) {
            warpgroup_mma<f16, TILE_KEYS / 8>(scores, {query[d][0], query[d][1], query[d][2], query[d][3]}, describe(stages.keys(step), 0, 2 * d));
        }
        end_product_group();
    };
    auto start_sums = [&](u32 step) {
        hold(softmax.sums), hold(shares);
        begin_products();
        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            u64 b = describe(stages.values(step), 8 * n, 0);
            warpgroup_mma<f16, HEAD_DIM / 8, true>(softmax.sums, {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]}, b);
        }
        end_product_group();
    };

    await_stage(first_step, true, false);
    start_scores(first_step);
    fetch_next(first_step);
    wait_for_products<0>();
    hold(scores);
    softmax.weigh(scores, first_step * TILE_KEYS, fades);
    softmax.advance(scores, fades, shares);
    _Pragma("unroll 1") for (u32 step = first_step + 1; step < end; step++) {
        await_stage(step, true, true);
        start_scores(step);
        start_sums(step - 1);
        fetch_next(step);
        wait_for_products<1>();
        hold(scores);
        softmax.weigh(scores, step * TILE_KEYS, fades);
        hold(scores);
        wait_for_products<0>();
        hold(softmax.sums), hold(scores);
        softmax.advance(scores, fades, shares);
    }
    await_stage(end, false, true);
    start_sums(end - 1);
    wait_for_products<0>();
    hold(softmax.sums);
    softmax.store(out, sinks);
}
