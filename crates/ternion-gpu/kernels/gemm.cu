// Many tokens times weights of any layout, on the instructions that a warp issues alone, after
// `prepare_input`. All warps copy and multiply. A tile's first steps are on their way while the last tile is stored.
// Defines: STAGES; RESIDENT, the blocks on a multiprocessor.

// The steps that are on their way while one is multiplied.
constexpr u32 AHEAD = STAGES - 1;
static_assert(AHEAD > 0 && DEPTH == 1 && CLUSTER == 1);

// One step, for the warp's first FRAGMENTS fragments of tokens.
template <u32 FRAGMENTS> DEVICE void multiply_step(Sums& sums, const SpanWeights<DIRECT>& weights, TokenPanels tokens, u32 count) {
    // An expert's tile is often far from full, so its empty fragments are left out, a quarter at a time.
    constexpr u32 FEWER = FRAGMENTS - greatest_of(TOKEN_FRAGMENTS / 4, 2);
    if constexpr (ROUTING == Grouped && FEWER > 0) {
        if (warp_token() + 8 * FEWER >= count) return multiply_step<FEWER>(sums, weights, tokens, count);
    }
    u32 lane = threadIdx.x % WARP;
    UNROLL for (u32 part = 0; part < PARTS; part++) {
        Operands a[ROW_FRAGMENTS];
        UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) a[i] = weights.part(i, part);
        UNROLL for (u32 j = 0; j < FRAGMENTS; j++) {
            uint4 b = load_matrices<false>(tokens.at(warp_token() + lane % 8, 4 * part + lane / 8) + 8 * j * tokens.ROW);
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) mma<NARROW>(sums[i][j], a[i].first, b.x, b.y);
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) mma<NARROW>(sums[i][j], IN_HALVES ? a[i].first : a[i].second, b.z, b.w);
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS && IN_HALVES; i++) mma<NARROW>(sums[i][j], a[i].second, b.x, b.y);
        }
    }
}

#define BOUNDS THREADS, RESIDENT

KERNEL(BOUNDS) gemm(const __grid_constant__ Product product, const NARROW* x, const Prepared* prepared, Sharing sharing, u32 tokens,
                    u32 row_tiles, u32 sharers) {
    const Shared start = AlignedShared().start;
    Schedule schedule(product.routes, tokens, row_tiles, sharers);
    Copiers copiers;
    auto start_work = [&](const Work& work, bool is_early) {
        copiers.aim(product, work, (const uint4*)x);
        UNROLL for (u32 n = 0; n < AHEAD; n++) copiers.copy_weights(start + n * STAGE_BYTES, work.first_step + n, work.first_step + n < work.end_step);
        if (is_early) wait_for_inputs();
        UNROLL for (u32 n = 0; n < AHEAD; n++) {
            copiers.tokens.copy(start + n * STAGE_BYTES, work.first_step + n, work.first_step + n < work.end_step);
            end_copy_group();
        }
    };
    if (ROUTING != Unrouted) wait_for_inputs();
    Work work = schedule.next();
    if (work.exists()) start_work(work, ROUTING == Unrouted);

    const Place place;
    SpanWeights<DIRECT> weights;
    while (work.exists()) {
        Sums sums = {};
        u32 used = 0, refilled = AHEAD * STAGE_BYTES;
        _Pragma("unroll 1") for (u32 step = work.first_step; step < work.end_step; step++) {
            wait_for_copies<AHEAD - 1>();
            __syncthreads();  // This stage has arrived for everyone, and the oldest is free to be refilled.
            weights.load(start + used, place, step, 0);
            copiers.copy_weights(start + refilled, step + AHEAD, step + AHEAD < work.end_step);
            copiers.tokens.copy(start + refilled, step + AHEAD, step + AHEAD < work.end_step);
            end_copy_group();
            if constexpr (SCALES_SUMS || IN_HALVES) {
                Sums of_step = {};
                multiply_step<TOKEN_FRAGMENTS>(of_step, weights, {start + used}, work.tokens.count);
                auto scale = [&](u32 octet) { return SCALES_SUMS ? place.block_scale(start + used, octet, step) : 1.0f; };
                UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) add_scaled<TOKEN_FRAGMENTS>(sums[i], of_step[i], scale(i), scale(ROW_FRAGMENTS + i));
            } else {
                multiply_step<TOKEN_FRAGMENTS>(sums, weights, {start + used}, work.tokens.count);
            }
            refilled = used, used = used == AHEAD * STAGE_BYTES ? 0 : used + STAGE_BYTES;
        }
        const Work done = work;
        work = schedule.next();
        __syncthreads();  // The stages have been read.
        if (work.exists()) start_work(work, false);
        finish_tile(sums, product, done, schedule, prepared, sharing);
    }
}
