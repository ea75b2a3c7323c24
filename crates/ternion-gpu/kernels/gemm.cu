// A tile of tokens times a tile of ternary, affine, f16 or bf16 weights, on tensor cores, after `prepare_input`.
// Where there are too few tiles to fill the device, the grid's second axis splits the columns. Defines: STAGES.

// The steps that are on their way while one is multiplied.
constexpr u32 AHEAD = STAGES - 1 - LAGGING;
static_assert(AHEAD > 0 && THREADS >= TILE_TOKENS);

KERNEL(THREADS) gemm(Product product, const uint4* x, const Prepared* prepared, FourTotals* partials, u32* arrivals, u32 tokens) {
    __shared__ Destination destinations[TILE_TOKENS];
    // Neighbouring blocks share the weights, which therefore come from memory once, or else an expert's tokens.
    u32 across = token_tiles<TILE_TOKENS>(tokens), down = gridDim.x / across;
    Tile tile = locate<TILE_ROWS>(product, ROUTING == Grouped ? blockIdx.x % down : blockIdx.x / across);
    u32 first_step = STEPS * blockIdx.y / gridDim.y, steps = STEPS * (blockIdx.y + 1) / gridDim.y - first_step;

    if (ROUTING != Unrouted) wait_for_inputs();
    TokenTile these = locate_tokens<TILE_TOKENS>(product.routes, ROUTING == Grouped ? blockIdx.x / down : blockIdx.x % across, tokens);
    if (these.count == 0) return;
    const AlignedShared shared;
    RowCopier<WEIGHT_CHUNKS, 16> weights(tile, these.expert, first_step * SLOT_BYTES, [](u32 slot, u32 byte) { return weight_at(slot, byte); });
#if AFFINE
    RowCopier<STEP_SCALINGS, sizeof(Scaling)> scalings(tile, these.expert, CODE_BYTES + first_step * SCALING_BYTES,
                                                     [](u32 slot, u32 byte) { return SCALINGS_AT + slot * SCALING_BYTES + byte; });
#endif
    auto fetch_weights = [&](Shared stage, bool wanted) {
        weights.next(stage, wanted);
#if AFFINE
        scalings.next(stage, wanted);
#endif
    };
    UNROLL for (u32 step = 0; step < AHEAD; step++) fetch_weights(shared.start + step * STAGE_BYTES, step < steps);
    TokenCopier inputs(these, x, first_step);
    if (ROUTING == Unrouted) wait_for_inputs();
    UNROLL for (u32 step = 0; step < AHEAD; step++) {
        inputs.next(shared.start + step * STAGE_BYTES, step < steps);
        end_copy_group();
    }
    u32 my_token = these.output(threadIdx.x);
    Destination mine = {my_token, prepared[my_token / SHARING]};

    Multiplier multiplier;
    auto load = [&](u32 stage) {
        wait_for_copies<AHEAD - 1>();
        publish_copies();
        __syncthreads();  // This stage has arrived for everyone, and the oldest is free to be refilled.
        multiplier.weights.load(shared.start + stage);
    };
    load(0);
    multiplier.begin();
    u32 used = 0, refilled = AHEAD * STAGE_BYTES;
    auto following = [](u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; };
    _Pragma("unroll 1") for (u32 left = steps; left > 0; left--, used = following(used), refilled = following(refilled)) {
        auto refill = [&] {
            fetch_weights(shared.start + refilled, left > AHEAD);
            inputs.next(shared.start + refilled, left > AHEAD);
            end_copy_group();
        };
        // After the last step, this loads weights that are never used.
        multiplier.step(TokenPanels{shared.start + used}, these.count, refill, [&] { load(following(used)); });
    }

    __syncthreads();  // The stages have been read.
    Results& results = *(Results*)shared.pointer;
    if (threadIdx.x < TILE_TOKENS) destinations[threadIdx.x] = mine;
    UNROLL for (u32 at = 0; at < ROW_FRAGMENTS * TOKEN_FRAGMENTS * 4; at++) {
        u32 i = at / 4 / TOKEN_FRAGMENTS, j = at / 4 % TOKEN_FRAGMENTS;
        u32 token = warp_token() + 8 * j + threadIdx.x % 4 * 2 + at % 2, slot = warp_slot() + 16 * i + at / 2 % 2 * 8 + threadIdx.x % WARP / 4;
        ((Total*)results.of[token])[slot] = multiplier.sums[i][j][at % 4];
    }
    __syncthreads();
    if (gridDim.y == 1 || join_splits(results, these.count, partials, arrivals)) store_results(tile, these.expert, results, destinations, these.count);
}
