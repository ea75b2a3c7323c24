// Prefill attention on the instructions that a warp issues alone. SLICE_DIM is a multiple of 16. Defines: STAGES.

constexpr u32 THREADS = COPIERS;

// Steps take the stages in turn.
struct Stages {
    Shared start = AlignedShared().start;

    __device__ KeyTile keys(u32 step) const { return {start + step % STAGES * 2 * KeyTile::BYTES}; }
    __device__ KeyTile values(u32 step) const { return {keys(step).start + KeyTile::BYTES}; }
    __device__ Shared end() const { return start + STAGES * 2 * KeyTile::BYTES; }
};

KERNEL(THREADS) attention_tiled(Batch batch, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out,
                                u32 singles, u32 sequences, u32 heads, u32 kv_heads, float scale) {
    const Stages stages;
    wait_for_inputs();
    const PrefillTile tile = locate_prefill(batch, blockIdx.x, gridDim.x, singles, sequences, heads, kv_heads);
    if (tile.tokens == 0) return;
    u32 first_step = oldest_seen(tile.first_position) / TILE_KEYS, end = div_ceil(tile.length, TILE_KEYS);
    auto fetch = [&](u32 step) {
        fetch_tile(stages.keys(step), keys, tile, kv_heads, step * TILE_KEYS);
        fetch_tile(stages.values(step), values, tile, kv_heads, step * TILE_KEYS);
        end_copy_group();
    };
    fetch(first_step);

    Softmax softmax = {batch, tile, heads};
    u32 query[SLICE_DIM / 16][4], first_chunk = softmax.first_element / 8;
    softmax.load_queries(query, q, scale);
    for (u32 step = first_step; step < end; step++) {
        if (STAGES == 1 && step > first_step) {
            __syncthreads();  // The only stage has been read.
            fetch(step);
        }
        wait_for_copies<0>();
        widen_tile(stages.keys(step));
        widen_tile(stages.values(step));
        __syncthreads();  // This stage has arrived for everyone, and the other is free to be refilled.
        if (STAGES > 1 && step + 1 < end) fetch(step + 1);
        if (!TWO_WAY && step * TILE_KEYS >= tile.first_position + softmax.warp_token + 16) continue;

        Scores scores = {};
        add_scores<1>(scores, query, stages.keys(step), first_chunk);
        if constexpr (SLICES > 1) join_slices(scores, stages.end());
        float fades[2];
        Shares shares;
        softmax.weigh(scores, step * TILE_KEYS, fades);
        softmax.advance(scores, fades, shares);
        softmax.add_values(shares, stages.values(step), first_chunk);
    }
    softmax.store(out, sinks);
}
