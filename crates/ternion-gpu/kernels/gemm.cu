// Many tokens times ternary, f16 or bf16 weights, on tensor cores. The input comes from `prepare_input`.
// Weights are the A operand and tokens are B. Ternary weights stay packed until they are in registers.
// Defines: WEIGHT, STAGES, and the tiling: a warp takes ROW_FRAGMENTS by TOKEN_FRAGMENTS fragments of 16 by 8, and a
// block has ROW_WARPS by TOKEN_WARPS warps.
//
// A stage holds eight 16-byte chunks of each token. Lane 4g + t takes chunks t and 4 + t of both operands. That is not
// the instruction's order of columns, but a sum does not care as long as both sides agree, and it makes loads wide.

constexpr bool TERNARY = same_type<WEIGHT, ternary>;
constexpr u32 THREADS = ROW_WARPS * TOKEN_WARPS * WARP;
constexpr u32 SLOTS = 16 * ROW_FRAGMENTS * ROW_WARPS;
constexpr u32 TILE_TOKENS = 8 * TOKEN_FRAGMENTS * TOKEN_WARPS;
constexpr u32 WEIGHT_CHUNKS = TERNARY ? 2 : 8;
constexpr u32 STEPS = PADDED_COLS / (TERNARY ? 128 : 64);

template <bool INTEGER> struct Accumulator { typedef float Type; };
template <> struct Accumulator<true> { typedef int Type; };

// Chunks are stored at their index xor these, so that the lanes that load together hit different banks.
DEVICE u32 token_swizzle(u32 token) { return token % 2 * 4; }
DEVICE u32 weight_swizzle(u32 slot) { return TERNARY ? slot / 4 % 2 : slot % 2 * 4; }

// A gate puts its first matrix in the upper half of each fragment and its second in the lower, so that one lane
// ends up with both sums.
DEVICE u32 row_of(u32 slot) { return MATRICES == 2 ? slot / 16 * 8 + slot % 8 : slot; }

struct Stage {
    uint4 tokens[TILE_TOKENS][8];
    uint4 weights[SLOTS][WEIGHT_CHUNKS];

    __device__ uint4 weight_chunk(u32 slot, u32 half, u32 t) const {
        if constexpr (TERNARY) {
            u32 word = ((const u32*)&weights[slot][half ^ weight_swizzle(slot)])[t];
            return {word & 0x03030303, word >> 2 & 0x03030303, word >> 4 & 0x03030303, word >> 6 & 0x03030303};
        } else {
            return weights[slot][(4 * half + t) ^ weight_swizzle(slot)];
        }
    }
};

KERNEL(THREADS) gemm(Product product, const uint4* x, const Prepared* prepared, u32 tokens) {
    extern __shared__ uint4 shared[];
    Stage* stages = (Stage*)shared;
    // Neighbouring blocks share weights, which therefore come from memory once.
    u32 token_tiles = div_ceil(tokens, TILE_TOKENS), first_token = blockIdx.x % token_tiles * TILE_TOKENS;
    Tile tile = locate<SLOTS / MATRICES>(product, blockIdx.x / token_tiles);
    u32 warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    u32 warp_slot = warp % ROW_WARPS * 16 * ROW_FRAGMENTS, warp_token = warp / ROW_WARPS * 8 * TOKEN_FRAGMENTS;

    auto fetch = [&](u32 step) {
        Stage& stage = stages[step % STAGES];
        if (step < STEPS) {
            UNROLL for (u32 first = 0; first < TILE_TOKENS * 8; first += THREADS) {
                u32 token = (first + threadIdx.x) / 8, chunk = threadIdx.x % 8;
                const uint4* from = x + ((u64)(first_token + token) * STEPS + step) * 8 + chunk;
                start_copy(&stage.tokens[token][chunk ^ token_swizzle(token)], from, first_token + token < tokens);
            }
            UNROLL for (u32 first = 0; first < SLOTS * WEIGHT_CHUNKS; first += THREADS) {
                u32 slot = (first + threadIdx.x) / WEIGHT_CHUNKS, chunk = threadIdx.x % WEIGHT_CHUNKS;
                if (SLOTS * WEIGHT_CHUNKS % THREADS != 0 && slot >= SLOTS) break;
                u32 row = tile.first_row + row_of(slot);
                const char* matrix = slot / 8 % 2 ? tile.of[MATRICES - 1].weights : tile.of[0].weights;
                const uint4* from = (const uint4*)matrix + ((u64)row * STEPS + step) * WEIGHT_CHUNKS + chunk;
                start_copy(&stage.weights[slot][chunk ^ weight_swizzle(slot)], from, row < tile.rows);
            }
        }
        end_copy_group();
    };

    wait_for_inputs();
    UNROLL for (u32 step = 0; step < STAGES - 1; step++) fetch(step);
    Accumulator<TERNARY>::Type sums[ROW_FRAGMENTS][TOKEN_FRAGMENTS][4] = {};
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // This stage has arrived for everyone, and the last one is free to be refilled.
        fetch(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
        UNROLL for (u32 half = 0; half < 2; half++) {
            uint4 b[TOKEN_FRAGMENTS];
            UNROLL for (u32 j = 0; j < TOKEN_FRAGMENTS; j++) b[j] = stage.tokens[warp_token + 8 * j + g][(4 * half + t) ^ token_swizzle(g)];
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
                uint4 upper = stage.weight_chunk(warp_slot + 16 * i + g, half, t);
                uint4 lower = stage.weight_chunk(warp_slot + 16 * i + g + 8, half, t);
                UNROLL for (u32 j = 0; j < TOKEN_FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], upper.x, lower.x, upper.y, lower.y, b[j].x, b[j].y);
                UNROLL for (u32 j = 0; j < TOKEN_FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], upper.z, lower.z, upper.w, lower.w, b[j].z, b[j].w);
            }
        }
    }

    UNROLL for (u32 column = 0; column < 2 * TOKEN_FRAGMENTS; column++) {
        u32 j = column / 2, token = first_token + warp_token + 8 * j + 2 * t + column % 2;
        if (token >= tokens) continue;
        Prepared input = prepared[token];
        constexpr u32 RESULTS = 2 * ROW_FRAGMENTS / MATRICES;
        auto row = [&](u32 result) { return tile.first_row + row_of(warp_slot + 8 * MATRICES * result + g); };
        // All the loads go before the stores, which the compiler must assume could overwrite them.
        PerMatrix addends[RESULTS];
        UNROLL for (u32 result = 0; result < RESULTS; result++) addends[result] = load_addends(tile, token, row(result));
        UNROLL for (u32 result = 0; result < RESULTS; result++) {
            PerMatrix mine;
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                u32 half_fragment = MATRICES * result + matrix;
                mine.at[matrix] = sums[half_fragment / 2][j][half_fragment % 2 * 2 + column % 2] - (TERNARY ? input.code_sum : 0);
            }
            store(tile, token, row(result), mine, input.step, addends[result]);
        }
    }
}
