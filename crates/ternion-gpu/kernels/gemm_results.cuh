// How a tile's sums leave `gemm.cu`: through shared memory, where those of its splits are joined.

constexpr u32 TILE_ROWS = SLOTS / MATRICES;

typedef Pack<Total, 4> FourTotals;

// The finished sums take the place of the stages. The spare quad spreads a fragment's tokens over the banks.
struct Results { FourTotals of[TILE_TOKENS][SLOTS / 4 + 1]; };

// Where a token's results go, and what they still need.
struct Destination {
    u32 output;
    Prepared input;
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
DEVICE void store_results(const Tile& tile, u32 expert, const Results& results, const Destination* destinations, u32 count) {
    constexpr u32 STRIDE = div_ceil(THREADS, TILE_ROWS), LOADS = least_of(TILE_TOKENS / STRIDE, 16);
    for (u32 in_tile = threadIdx.x % TILE_ROWS; in_tile < TILE_ROWS && tile.first_row + in_tile < tile.rows; in_tile += THREADS) {
        u32 row = tile.first_row + in_tile;
        PerMatrix biases = load_biases(tile, expert, row);
        for (u32 first = threadIdx.x / TILE_ROWS; first < count; first += LOADS * STRIDE) {
            // All the loads go before the stores, which the compiler must assume could overwrite them.
            float residuals[LOADS];
            UNROLL for (u32 i = 0; i < LOADS; i++) {
                residuals[i] = load_residual(tile, destinations[least_of(first + i * STRIDE, count - 1)].output, row);
            }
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
