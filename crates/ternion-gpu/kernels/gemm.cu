// A tile of tokens times a tile of ternary, affine, f16 or bf16 weights, on tensor cores, after `prepare_input`.
// Where there are too few tiles to fill the device, the grid's second axis splits the columns. Defines: STAGES.

constexpr u32 AHEAD = STAGES - 1 - LAGGING;
constexpr u32 TILE_ROWS = SLOTS / MATRICES;
static_assert(AHEAD > 0 && THREADS >= TILE_TOKENS);

typedef Pack<Total, 4> FourTotals;

// The finished sums take the place of the stages. The spare quad spreads a fragment's tokens over the banks.
struct Results { FourTotals of[TILE_TOKENS][SLOTS / 4 + 1]; };

// Where a token's results go, and what they still need.
struct Destination {
    u32 output;
    Prepared input;
};

// Copies COUNT pieces of BYTES from each of the tile's weight rows, at each step. A thread has the same piece of rows
// that lie a fixed way apart, so one address serves them all.
template <u32 COUNT, u32 BYTES> struct RowCopier {
    static constexpr u32 LANES = COUNT <= 2 ? COUNT : COUNT <= 4 ? 4 : 8, STRIDE = THREADS / LANES;
    static_assert(STRIDE % 16 == 0);
    const char* from;
    u32 to, rows;

    // `start` is the first piece's place in a row, and `place` gives that of a slot's byte in a stage.
    template <class Place> __device__ RowCopier(const Tile& tile, u32 expert, u32 start, Place place) {
        u32 slot = threadIdx.x / LANES, piece = threadIdx.x % LANES, row = tile.first_row + row_of(slot);
        const char* matrix = slot / 8 % 2 ? tile.of[MATRICES - 1].weights : tile.of[0].weights;
        from = kept(matrix + row_offset(tile, expert, row) + start + piece * BYTES);
        to = kept(place(slot, piece * BYTES));
        // Rows that do not exist are left as they are, since their sums are never used.
        rows = kept(piece < COUNT && slot < SLOTS && row < tile.rows ? tile.rows - row : 0);
    }

    __device__ void next(Shared stage, bool wanted) {
        UNROLL for (u32 slot = 0; slot < SLOTS; slot += STRIDE) {
            start_copy<BYTES>(stage + to + slot * COUNT * BYTES, from + slot / MATRICES * ROW_BYTES, wanted && slot / MATRICES < rows);
        }
        from += COUNT * BYTES;
    }
};

// Likewise for the tile's tokens, which lie anywhere if they are grouped by expert.
struct TokenCopier {
    static constexpr u32 STRIDE = THREADS / TOKEN_CHUNKS, LOADS = div_ceil(TILE_TOKENS, STRIDE);
    static_assert(STRIDE % 8 == 0);
    const uint4* from;
    u32 inputs[ROUTING == Grouped ? LOADS : 1], to, tokens;

    __device__ TokenCopier(const TokenTile& these, const uint4* x, u32 step) {
        u32 token = threadIdx.x / TOKEN_CHUNKS, chunk = threadIdx.x % TOKEN_CHUNKS;
        from = kept(x + ((u64)(ROUTING == Grouped ? 0 : these.first + token) * STEPS + step) * TOKEN_CHUNKS + chunk);
        if constexpr (ROUTING == Grouped) UNROLL for (u32 i = 0; i < LOADS; i++) inputs[i] = these.input(i * STRIDE + token);
        to = kept(TokenPanels{0}.at(token, chunk));
        tokens = kept(token < these.count ? these.count - token : 0);
    }

    __device__ void next(Shared stage, bool wanted) {
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            u32 row = ROUTING == Grouped ? inputs[ROUTING == Grouped ? i : 0] : i * STRIDE;
            start_copy<16>(stage + to + i * STRIDE * TokenPanels::ROW, from + (u64)row * (STEPS * TOKEN_CHUNKS), wanted && i * STRIDE < tokens);
        }
        from += TOKEN_CHUNKS;
    }
};

// Leaves the sum of all the splits in the block that finishes last, and tells whether this is the one.
DEVICE bool join_splits(Results& results, u32 count, FourTotals* partials, u32* arrivals) {
    constexpr u32 QUADS = SLOTS / 4, TILE_QUADS = TILE_TOKENS * QUADS, LOADS = least_of(TILE_QUADS / THREADS, 4);
    partials += (u64)blockIdx.x * gridDim.y * TILE_QUADS;
    for (u32 at = threadIdx.x; at < count * QUADS; at += THREADS) partials[blockIdx.y * TILE_QUADS + at] = results.of[at / QUADS][at % QUADS];
    if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return false;
    for (u32 first = threadIdx.x; first < count * QUADS; first += LOADS * THREADS) {
        FourTotals sums[LOADS] = {};
        _Pragma("unroll 4") for (u32 split = 0; split < gridDim.y; split++) {
            UNROLL for (u32 i = 0; i < LOADS; i++) {
                FourTotals part = partials[split * TILE_QUADS + least_of(first + i * THREADS, count * QUADS - 1)];
                UNROLL for (u32 j = 0; j < 4; j++) sums[i].at[j] += part.at[j];
            }
        }
        UNROLL for (u32 i = 0; i < LOADS; i++) results.of[(first + i * THREADS) / QUADS][first % QUADS] = sums[i];
    }
    __syncthreads();
    return true;
}

// A thread has one row, and its neighbours the next ones, so that memory sees whole lines.
DEVICE void store_results(const Tile& tile, const Results& results, const Destination* destinations, u32 count) {
    constexpr u32 STRIDE = div_ceil(THREADS, TILE_ROWS), LOADS = least_of(TILE_TOKENS / STRIDE, 16);
    for (u32 in_tile = threadIdx.x % TILE_ROWS; in_tile < TILE_ROWS && tile.first_row + in_tile < tile.rows; in_tile += THREADS) {
        u32 row = tile.first_row + in_tile;
        PerMatrix biases = load_biases(tile, row);
        for (u32 first = threadIdx.x / TILE_ROWS; first < count; first += LOADS * STRIDE) {
            // All the loads go before the stores, which the compiler must assume could overwrite them.
            float residuals[LOADS];
            UNROLL for (u32 i = 0; i < LOADS; i++) residuals[i] = load_residual(tile, destinations[least_of(first + i * STRIDE, count - 1)].output, row);
            UNROLL for (u32 i = 0; i < LOADS; i++) {
                u32 token = least_of(first + i * STRIDE, count - 1);
                Destination to = destinations[token];
                PerMatrix sums;
                UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                    sums.at[matrix] = ((const Total*)results.of[token])[slot_of(in_tile, matrix)] - (TERNARY ? to.input.code_sum : 0);
                }
                float result = finished(tile, sums, to.input.step / GAIN, {biases, residuals[i]});
                if (first + i * STRIDE < count) tile.of[0].out[(u64)to.output * tile.rows + row] = result;
            }
        }
    }
}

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
    RowCopier<STEP_GROUPS, sizeof(Scaling)> scalings(tile, these.expert, CODE_BYTES + first_step * SCALING_BYTES,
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
    if (gridDim.y == 1 || join_splits(results, these.count, partials, arrivals)) store_results(tile, results, destinations, these.count);
}
