// E4M3 weights times one token. There are too many weights in a byte to read the input again for every few rows, so each
// thread keeps the same columns of it in registers, and a block takes ROWS whole rows at a time. The norm's root is applied
// last. Defines: INPUT, NORM, WARPS, ROWS.

constexpr u32 THREADS = WARPS * WARP, SLOTS = ROWS * MATRICES;
// A run is the 16 columns of one load.
constexpr u32 RUNS = div_ceil(PADDED_COLS, 16 * THREADS);
static_assert((SLOTS & (SLOTS - 1)) == 0 && SLOTS <= WARP);

// Leaves the warp's sum of slot s in the lanes from s * WARP / SLOTS on. At each turn, a lane gives half of its slots away.
template <u32 LEFT = SLOTS> DEVICE float sum_over_lanes(float (&sums)[SLOTS]) {
    constexpr u32 KEPT = LEFT / 2, MASK = WARP / SLOTS * KEPT;
    if constexpr (KEPT == 0) {
        return warp_reduce<WARP / SLOTS>(sums[0], Sum());
    } else {
        bool is_upper = threadIdx.x & MASK;
        UNROLL for (u32 i = 0; i < KEPT; i++) {
            float lower = sums[i], upper = sums[KEPT + i];
            sums[i] = (is_upper ? upper : lower) + from_lane_xor(is_upper ? lower : upper, MASK);
        }
        return sum_over_lanes<KEPT>(sums);
    }
}

struct Run {
    uint4 codes;
    float scale;

    __device__ void load(const char* row, u32 col) {
        codes = load_weights((const uint4*)(row + col));
        if (BLOCKED) scale = scales_of(row)[col / BLOCK_COLS];
    }

    __device__ float times(const Pack<float, 16>& inputs, float sum) const {
        const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
        float part = BLOCKED ? 0.0f : sum;
        UNROLL for (u32 i = 0; i < 16; i += 2) {
            u32 pair = widen_e4m3(words[i / 4] >> i % 4 * 8);
            part += to_float(f16{(u16)pair}) * inputs.at[i];
            part += to_float(f16{(u16)(pair >> 16)}) * inputs.at[i + 1];
        }
        return BLOCKED ? sum + part * scale : part;
    }
};

// `tiles` counts the tiles of ROWS rows over all segments.
KERNEL(THREADS) fp8_gemv(Product product, const INPUT* x, const float* norm, u32 tiles, float eps) {
    // Tiles take the two in turn, so that one barrier is enough.
    __shared__ float parts[2][SLOTS][WARPS], squares[WARPS];
    u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    auto first_col = [](u32 run) { return 16 * (run * THREADS + threadIdx.x); };
    // Rows and columns past the end repeat the last, and count for nothing.
    Run weights[SLOTS][RUNS];
    auto load_slot = [&](const Tile& tile, u32 slot) {
        const char* row = tile.of[slot % MATRICES].weights + row_offset(tile, 0, least_of(tile.first_row + slot / MATRICES, tile.rows - 1));
        UNROLL for (u32 run = 0; run < RUNS; run++) weights[slot][run].load(row, least_of(first_col(run), PADDED_COLS - 16));
    };
    Tile tile = locate<ROWS>(product, blockIdx.x);
    UNROLL for (u32 slot = 0; slot < SLOTS; slot++) load_slot(tile, slot);
    Pack<float, 16> inputs[RUNS];
    if constexpr (NORM) UNROLL for (u32 run = 0; run < RUNS; run++) inputs[run] = load_pack<16, COLS>(norm, first_col(run));
    wait_for_inputs();

    float own_squares = 0.0f;
    UNROLL for (u32 run = 0; run < RUNS; run++) {
        Pack<INPUT, 16> stored = load_pack<16, COLS>(x, first_col(run));
        UNROLL for (u32 i = 0; i < 16; i++) {
            float wide = to_float(stored.at[i]);
            own_squares += wide * wide;
            inputs[run].at[i] = NORM ? wide * inputs[run].at[i] : wide;
        }
    }
    if constexpr (NORM) if (own_squares = warp_reduce(own_squares, Sum()); lane == 0) squares[warp] = own_squares;

    _Pragma("unroll 1") for (u32 index = blockIdx.x, turn = 0; index < tiles; index += gridDim.x, turn ^= 1) {
        // Thread r finishes row r.
        u32 my_row = threadIdx.x < ROWS ? tile.first_row + threadIdx.x : tile.rows;
        RowTerms row_terms = load_terms(tile, 0, 0, my_row);
        bool has_next = index + gridDim.x < tiles;
        const Tile next = locate<ROWS>(product, has_next ? index + gridDim.x : index);
        float sums[SLOTS] = {};
        UNROLL for (u32 slot = 0; slot < SLOTS; slot++) {
            UNROLL for (u32 run = 0; run < RUNS; run++) sums[slot] = weights[slot][run].times(inputs[run], sums[slot]);
            if (has_next) load_slot(next, slot);
        }
        float sum = sum_over_lanes(sums);
        if (lane % (WARP / SLOTS) == 0) parts[turn][lane / (WARP / SLOTS)][warp] = sum;
        __syncthreads();
        if (threadIdx.x < ROWS) {
            PerMatrix mine = {};
            float total_squares = 0.0f;
            UNROLL for (u32 other = 0; other < WARPS; other++) {
                UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) mine.at[matrix] += parts[turn][MATRICES * threadIdx.x + matrix][other];
                if (NORM) total_squares += squares[other];
            }
            store(tile, 0, my_row, mine, (NORM ? rsqrtf(total_squares / COLS + eps) : 1.0f) / E4M3_GAIN, row_terms);
        }
        tile = next;
    }
}
