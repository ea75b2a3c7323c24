// Prefill attention on the instructions that a warp issues alone. SLICE_DIM is a multiple of 16. Defines: STAGES.

constexpr u32 THREADS = COPIERS;

// Steps take the stages in turn.
struct Stages {
    Shared start = AlignedShared().start;

    __device__ KeyTile keys(u32 step) const { return {start + step % STAGES * 2 * KeyTile::BYTES}; }
    __device__ KeyTile values(u32 step) const { return {keys(step).start + KeyTile::BYTES}; }
    __device__ Shared end() const { return start + STAGES * 2 * KeyTile::BYTES; }
};

// Adds the other warp's part to the scores. The barrier at the start of a step keeps this from overtaking its reads.
DEVICE void join_slices(Scores& scores, Shared room) {
    UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) {
        u32 words[4];
        UNROLL for (u32 i = 0; i < 4; i++) words[i] = __float_as_uint(scores[n][i]);
        store_shared(room + 16 * (n * THREADS + threadIdx.x), words);
    }
    sync_pair_of_warps();
    UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) {
        u32 words[4];
        load_shared<4>(words, room + 16 * (n * THREADS + (threadIdx.x ^ WARP)));
        UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] += __uint_as_float(words[i]);
    }
}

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
    u32 query[SLICE_DIM / 16][4], lane = threadIdx.x % WARP, first_chunk = softmax.first_element / 8;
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
        UNROLL for (u32 d = 0; d < SLICE_DIM / 16; d++) {
            UNROLL for (u32 n = 0; n < TILE_KEYS / 16; n++) {
                uint4 b = load_matrices<false>(stages.keys(step).at(16 * n + lane / 16 * 8 + lane % 8, first_chunk + 2 * d + lane / 8 % 2));
                mma<f16>(scores[2 * n], {query[d][0], query[d][1], query[d][2], query[d][3]}, b.x, b.y);
                mma<f16>(scores[2 * n + 1], {query[d][0], query[d][1], query[d][2], query[d][3]}, b.z, b.w);
            }
        }
        if constexpr (SLICES > 1) join_slices(scores, stages.end());
        float fades[2];
        Shares shares;
        softmax.weigh(scores, step * TILE_KEYS, fades);
        softmax.advance(scores, fades, shares);
        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            UNROLL for (u32 d = 0; d < SLICE_DIM / 8; d += 2) {
                uint4 b = load_matrices<true>(stages.values(step).at(8 * n + lane % 16, first_chunk + d + lane / 16));
                mma<f16>(softmax.sums[d], {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]}, b.x, b.y);
                mma<f16>(softmax.sums[d + 1], {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]}, b.z, b.w);
            }
        }
    }
    softmax.store(out, sinks);
}
