// Weights of any layout times inputs of any type, in f32, TOKENS tokens at a time. A warp takes ROWS rows, and a lane
// eight columns of each at a step. The norm's root is applied to the finished sums, so no barrier is needed.
// Defines: INPUT, NORM, ROWS, WARPS, TOKENS, and BATCH, the steps whose loads are in flight together.

constexpr u32 STEP_COLS = 8 * WARP;
constexpr u32 STEPS = div_ceil(PADDED_COLS, STEP_COLS);

KERNEL(WARPS * WARP) float_gemv(Product product, const INPUT* x, const float* norm, u32 tokens, float eps) {
    u32 lane = threadIdx.x % WARP;
    Tile tile = locate<ROWS>(product, blockIdx.x * WARPS + threadIdx.x / WARP);
    Octet<WEIGHT> weights[BATCH][MATRICES][ROWS];
    auto load_batch = [&](u32 expert, u32 first_step) {
        UNROLL for (u32 step = 0; step < BATCH; step++) {
            u32 col = (first_step + step) * STEP_COLS + 8 * lane;
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                UNROLL for (u32 row = 0; row < ROWS; row++) {
                    weights[step][matrix][row] = {};
                    if (col >= PADDED_COLS || tile.first_row + row >= tile.rows) continue;
                    weights[step][matrix][row].load(tile.of[matrix].weights + row_offset(tile, expert, tile.first_row + row), col);
                }
            }
        }
    };
    if (ROUTING == Unrouted) load_batch(0, 0);
    wait_for_inputs();

    for (u64 index = blockIdx.y; index < token_tiles<TOKENS>(tokens); index += gridDim.y) {
        TokenTile these = locate_tokens<TOKENS>(product.routes, index, tokens);
        if (these.count == 0) break;
        const INPUT* rows_of_x[TOKENS];
        UNROLL for (u32 t = 0; t < TOKENS; t++) rows_of_x[t] = x + (u64)these.input(t) * COLS;
        // Lane ROWS * t + r finishes row r of token t.
        u32 my_token = these.output(lane / ROWS), my_row = lane / ROWS < these.count ? tile.first_row + lane % ROWS : tile.rows;
        RowTerms row_terms = load_terms(tile, these.expert, my_token, my_row);
        float sums[TOKENS][MATRICES][ROWS] = {}, squares[TOKENS] = {};
        _Pragma("unroll 1") for (u32 first_step = 0; first_step < STEPS; first_step += BATCH) {
            if (ROUTING != Unrouted || first_step > 0 || index != blockIdx.y) load_batch(these.expert, first_step);
            UNROLL for (u32 step = 0; step < BATCH; step++) {
                u32 col = (first_step + step) * STEP_COLS + 8 * lane;
                Pack<float, 8> norm_weights = NORM ? load_pack<8, COLS>(norm, col) : Pack<float, 8>{};
                UNROLL for (u32 t = 0; t < TOKENS; t++) {
                    Pack<INPUT, 8> inputs = load_pack<8, COLS>(rows_of_x[t], col);
                    UNROLL for (u32 i = 0; i < 8; i++) {
                        float input = to_float(inputs.at[i]);
                        if constexpr (NORM) {
                            squares[t] += input * input;
                            input *= norm_weights.at[i];
                        }
                        UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                            UNROLL for (u32 row = 0; row < ROWS; row++) sums[t][matrix][row] += weights[step][matrix][row][i] * input;
                        }
                    }
                }
            }
        }

        // Otherwise every comparison with the lane is kept, as a mask, in scalar registers that wide waves run out of.
        pin(lane);
        PerMatrix mine = {};
        float my_squares = 0.0f;
        UNROLL for (u32 t = 0; t < TOKENS; t++) {
            float token_squares = NORM ? warp_reduce(squares[t], Sum()) : 0.0f;
            if (lane / ROWS == t) my_squares = token_squares;
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                UNROLL for (u32 row = 0; row < ROWS; row++) {
                    float sum = warp_reduce(sums[t][matrix][row], Sum());
                    if (lane == ROWS * t + row) mine.at[matrix] = sum;
                }
            }
        }
        store(tile, my_token, my_row, mine, NORM ? rsqrtf(my_squares / COLS + eps) : 1.0f, row_terms);
    }
}
