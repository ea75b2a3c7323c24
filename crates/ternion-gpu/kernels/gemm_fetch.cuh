// How `gemm.cu` copies each step to shared memory, with few instructions and no branch.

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
