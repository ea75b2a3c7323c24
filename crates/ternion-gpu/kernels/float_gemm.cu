// Many tokens times weights of any layout, in f32. A step's weights and inputs are widened into shared memory, while the
// next step travels into registers. Each half of the block takes half of a step's columns, and a thread four slots of
// four tokens. The norm's root is applied to the finished sums. Defines: INPUT, NORM.

constexpr u32 THREADS = 256, TILE_TOKENS = 32, SLOTS = 64, TILE_ROWS = SLOTS / MATRICES;
constexpr u32 STEP_COLS = 64, STEPS = PADDED_COLS / STEP_COLS;

typedef Pack<float, 4> Quad;

// The spare quad puts neighbouring rows in different banks.
struct StagedRow { Quad quads[STEP_COLS / 4 + 1]; };

KERNEL(THREADS) float_gemm(Product product, const INPUT* x, const float* norm, u32 tokens, float eps) {
    __shared__ StagedRow staged_weights[SLOTS], staged_inputs[TILE_TOKENS];
    __shared__ float inverse_roots[TILE_TOKENS];
    // Neighbouring blocks share weights, which therefore come from memory once.
    u32 across = token_tiles<TILE_TOKENS>(tokens);
    Tile tile = locate<TILE_ROWS>(product, blockIdx.x / across);
    wait_for_inputs();
    TokenTile these = locate_tokens<TILE_TOKENS>(product.routes, blockIdx.x % across, tokens);
    if (these.count == 0) return;

    // Eight threads copy a token, and a slot of each half of the tile. Those past the end repeat the last.
    u32 copied = threadIdx.x / 8, octet = threadIdx.x % 8;
    const INPUT* input = x + (u64)these.input(copied) * COLS;
    const char* rows[2];
    UNROLL for (u32 half = 0; half < 2; half++) {
        u32 row = least_of(tile.first_row + (32 * half + copied) % TILE_ROWS, tile.rows - 1);
        rows[half] = tile.of[half % MATRICES].weights + row_offset(tile, these.expert, row);
    }
    Octet<WEIGHT> weights[2];
    Pack<INPUT, 8> inputs;
    Pack<float, 8> norm_weights;
    auto fetch = [&](u32 step) {
        u32 col = step * STEP_COLS + 8 * octet;
        UNROLL for (u32 half = 0; half < 2; half++) weights[half].load(rows[half], col);
        inputs = load_pack<8, COLS>(input, col);
        if constexpr (NORM) norm_weights = load_pack<8, COLS>(norm, col);
    };

    u32 first_slot = threadIdx.x % 16, first_token = threadIdx.x / 16 % 8 * 4, first_quad = threadIdx.x / 128 * 8;
    float sums[4][4] = {}, squares = 0.0f;
    fetch(0);
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        __syncthreads();  // The last step has been read.
        UNROLL for (u32 quad = 0; quad < 2; quad++) {
            Quad of_input, of_half[2];
            UNROLL for (u32 i = 0; i < 4; i++) {
                of_input.at[i] = to_float(inputs.at[4 * quad + i]);
                if constexpr (NORM) squares += of_input.at[i] * of_input.at[i], of_input.at[i] *= norm_weights.at[4 * quad + i];
                UNROLL for (u32 half = 0; half < 2; half++) of_half[half].at[i] = weights[half][4 * quad + i];
            }
            staged_inputs[copied].quads[8 * quad + octet] = of_input;
            UNROLL for (u32 half = 0; half < 2; half++) staged_weights[32 * half + copied].quads[8 * quad + octet] = of_half[half];
        }
        __syncthreads();  // This one has been written.
        if (step + 1 < STEPS) fetch(step + 1);
        _Pragma("unroll 2") for (u32 quad = first_quad; quad < first_quad + 8; quad++) {
            Quad a[4], b[4];
            UNROLL for (u32 i = 0; i < 4; i++) a[i] = staged_weights[first_slot + 16 * i].quads[quad], b[i] = staged_inputs[first_token + i].quads[quad];
            UNROLL for (u32 at = 0; at < 64; at++) sums[at / 4 % 4][at % 4] += b[at / 4 % 4].at[at / 16] * a[at % 4].at[at / 16];
        }
    }

    squares = warp_reduce<8>(squares, Sum());
    if (octet == 0) inverse_roots[copied] = NORM ? rsqrtf(squares / COLS + eps) : 1.0f;
    __syncthreads();  // The steps have been read, so the second half of the block can leave its sums in their place.
    auto other_half = [&](u32 token) -> Quad& { return staged_inputs[first_token + token].quads[first_slot]; };
    if (first_quad > 0) UNROLL for (u32 token = 0; token < 4; token++) other_half(token) = {{sums[token][0], sums[token][1], sums[token][2], sums[token][3]}};
    __syncthreads();
    if (first_quad > 0) return;
    UNROLL for (u32 token = 0; token < 4; token++) {
        if (first_token + token >= these.count) break;
        u32 output = these.output(first_token + token);
        UNROLL for (u32 i = 0; i < 4 / MATRICES; i++) {
            PerMatrix mine;
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) mine.at[matrix] = sums[token][i + 2 * matrix] + other_half(token).at[i + 2 * matrix];
            u32 row = tile.first_row + first_slot + 16 * i;
            store(tile, output, row, mine, inverse_roots[first_token + token], load_terms(tile, these.expert, output, row));
        }
    }
}
