// How `gemm.cu` copies each step to shared memory, with few instructions and no branch.

constexpr u32 THREADS = TILE_WARPS * WARP;

// Copies ROW_CHUNKS chunks from each of the tile's weight rows. A thread has the same chunk of rows that lie a fixed way
// apart, so one address serves all those of a matrix.
template <u32 ROW_CHUNKS> struct RowCopier {
    static constexpr u32 LANES = ROW_CHUNKS <= 2 ? ROW_CHUNKS : ROW_CHUNKS <= 4 ? 4 : 8, STRIDE = THREADS / LANES;
    // Where there are threads enough, each takes only one matrix.
    static constexpr u32 TURNS = STRIDE > TILE_ROWS ? 1 : MATRICES;
    static_assert(STRIDE % 8 == 0);
    const char* from[TURNS];
    u32 to, rows;

    // `start` is the first chunk's place in a row, and `place` gives that of a slot's byte in a stage.
    template <class Place> __device__ void aim(const Tile& tile, u32 expert, u32 start, Place place) {
        u32 slot = threadIdx.x / LANES, chunk = threadIdx.x % LANES, row = tile.first_row + slot % TILE_ROWS;
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            const char* matrix = turn + slot / TILE_ROWS > 0 ? tile.of[MATRICES - 1].weights : tile.of[0].weights;
            from[turn] = kept(matrix + row_offset(tile, expert, row) + start + 16 * chunk);
        }
        to = kept(place(slot, 16 * chunk));
        // Rows that do not exist are left as they are, since their sums are never used.
        rows = kept(chunk < ROW_CHUNKS && slot < SLOTS && row < tile.rows ? tile.rows - row : 0);
    }

    // From `byte` after the start.
    __device__ void copy(Shared stage, u32 byte, bool wanted) const {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            UNROLL for (u32 row = 0; row < TILE_ROWS; row += STRIDE) {
                start_copy(stage + to + (turn * TILE_ROWS + row) * ROW_CHUNKS * 16, from[turn] + byte + row * ROW_BYTES, wanted && row < rows);
            }
        }
    }
};

// Likewise for the tile's tokens, which lie anywhere if they are grouped by expert.
struct TokenCopier {
    static constexpr u32 STRIDE = THREADS / TOKEN_CHUNKS, LOADS = div_ceil(TILE_TOKENS, STRIDE);
    static_assert(STRIDE % 8 == 0);
    const uint4* from;
    u32 inputs[ROUTING == Grouped ? LOADS : 1], to, tokens;

    __device__ void aim(const TokenTile& these, const uint4* x) {
        u32 token = threadIdx.x / TOKEN_CHUNKS, chunk = threadIdx.x % TOKEN_CHUNKS;
        from = kept(x + (u64)(ROUTING == Grouped ? 0 : these.first + token) * STEPS * TOKEN_CHUNKS + chunk);
        if constexpr (ROUTING == Grouped) UNROLL for (u32 i = 0; i < LOADS; i++) inputs[i] = these.input(i * STRIDE + token);
        to = kept(TokenPanels{0}.at(token, chunk));
        tokens = kept(token < these.count ? these.count - token : 0);
    }

    __device__ void copy(Shared stage, u32 step, bool wanted) const {
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            u32 row = ROUTING == Grouped ? inputs[ROUTING == Grouped ? i : 0] : i * STRIDE;
            const uint4* chunk = from + step * TOKEN_CHUNKS + (u64)row * (STEPS * TOKEN_CHUNKS);
            start_copy(stage + to + i * STRIDE * TokenPanels::ROW, chunk, wanted && i * STRIDE < tokens);
        }
    }
};

// All the copies of one piece of work.
struct Copiers {
    RowCopier<SLOT_BYTES / 16> codes;
    RowCopier<greatest_of(SLOT_SCALING_BYTES / 16, 1)> scalings;
    TokenCopier tokens;

    __device__ void aim(const Product& product, const Work& work, const uint4* x) {
        const Tile tile = locate<TILE_ROWS>(product, work.row_tile);
        codes.aim(tile, work.tokens.expert, 0, [](u32 slot, u32 byte) { return weight_at(slot, byte); });
#if AFFINE || BLOCKED
        scalings.aim(tile, work.tokens.expert, CODE_BYTES, [](u32 slot, u32 byte) { return SCALINGS_AT + slot * SLOT_SCALING_BYTES + byte; });
#endif
        tokens.aim(work.tokens, x);
    }

    __device__ void copy_weights(Shared stage, u32 step, bool wanted) const {
        codes.copy(stage, step * SLOT_BYTES, wanted);
        // A second chunk that the step does not reach into may lie beyond the matrix.
        if (SCALINGS_STRADDLE && threadIdx.x % 2 == 1) wanted &= step * STEP_SCALING_BYTES % 16 + STEP_SCALING_BYTES > 16;
        if (SLOT_SCALING_BYTES > 0) scalings.copy(stage, step * STEP_SCALING_BYTES / 16 * 16, wanted);
    }
};
