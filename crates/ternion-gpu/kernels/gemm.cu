// Many tokens times ternary, affine, f16 or bf16 weights, on tensor cores. The input comes from `prepare_input`.
// Weights are the A operand and tokens are B. Codes stay packed until they are in registers.
// Defines: WEIGHT, AFFINE, STAGES, and the tiling: a warp takes ROW_FRAGMENTS by TOKEN_FRAGMENTS fragments of 16 by 8,
// and a block has ROW_WARPS by TOKEN_WARPS warps.
//
// A stage holds parts of four 16-byte chunks of each token. Lane 4g + t takes chunk t of a part of both operands. That is
// not the instruction's order of columns, but a sum does not care as long as both sides agree, and it makes loads wide.

constexpr bool TERNARY = same_type<WEIGHT, ternary>;
constexpr u32 THREADS = ROW_WARPS * TOKEN_WARPS * WARP;
constexpr u32 SLOTS = 16 * ROW_FRAGMENTS * ROW_WARPS;
constexpr u32 TILE_TOKENS = 8 * TOKEN_FRAGMENTS * TOKEN_WARPS;
constexpr u32 STEP_COLS = TERNARY || AFFINE ? 128 : 64, STEPS = PADDED_COLS / STEP_COLS;
constexpr u32 PARTS = AFFINE ? 4 : 2, TOKEN_CHUNKS = 4 * PARTS, TOKEN_LOADS = TILE_TOKENS * TOKEN_CHUNKS / THREADS;
static_assert(TILE_TOKENS * TOKEN_CHUNKS % THREADS == 0);

template <bool INTEGER> struct Accumulator { typedef float Type; };
template <> struct Accumulator<true> { typedef int Type; };

// Chunks are stored at their index xor these, so that the lanes that load together hit different banks.
DEVICE u32 token_swizzle(u32 token) { return token % 2 * 4; }
DEVICE u32 weight_swizzle(u32 slot) { return AFFINE ? 0 : TERNARY ? slot / 4 % 2 : slot % 2 * 4; }

// A gate puts its first matrix in the upper half of each fragment and its second in the lower, so that one lane
// ends up with both sums.
DEVICE u32 row_of(u32 slot) { return MATRICES == 2 ? slot / 16 * 8 + slot % 8 : slot; }

#if AFFINE
constexpr u32 WEIGHT_CHUNKS = CODE_BITS, STEP_GROUPS = STEP_COLS / GROUP_COLS;
constexpr float GAIN = F16_GAIN;

// Two of the four `codes` as f16 weights. A byte under the exponent of 1024 reads as 1024 more than it is.
DEVICE u32 weight_pair(u32 codes, u32 selector, u32 scale, u32 bias) {
    u32 pair = __byte_perm(codes, 0x64646464, selector);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64006400));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(bias));
    return pair;
}

struct StageWeights {
    // An odd count of chunks spreads the rows over the banks.
    uint4 chunks[SLOTS][WEIGHT_CHUNKS | 1];
    Scaling scalings[STEP_GROUPS][SLOTS];

    __device__ uint4 chunk(u32 slot, u32 part, u32 t) const {
        uint2 codes = octet_of(low_plane(chunks[slot], part), high_plane(chunks[slot], part), t);
        Scaling scaling = scalings[part * UNIT_COLS / GROUP_COLS][slot];
        float wide_scale = to_float(scaling.scale) * GAIN, wide_bias = to_float(scaling.bias) * GAIN;
        u32 scale = pack_f16(wide_scale, wide_scale), bias = pack_f16(wide_bias, wide_bias);
        return {weight_pair(codes.x, 0x4140, scale, bias), weight_pair(codes.x, 0x4342, scale, bias),
                weight_pair(codes.y, 0x4140, scale, bias), weight_pair(codes.y, 0x4342, scale, bias)};
    }
};
#else
constexpr u32 WEIGHT_CHUNKS = TERNARY ? 2 : 8;
constexpr float GAIN = 1.0f;

struct StageWeights {
    uint4 chunks[SLOTS][WEIGHT_CHUNKS];

    __device__ uint4 chunk(u32 slot, u32 part, u32 t) const {
        if constexpr (TERNARY) {
            u32 word = ((const u32*)&chunks[slot][part ^ weight_swizzle(slot)])[t];
            return {word & 0x03030303, word >> 2 & 0x03030303, word >> 4 & 0x03030303, word >> 6 & 0x03030303};
        } else {
            return chunks[slot][(4 * part + t) ^ weight_swizzle(slot)];
        }
    }
};
#endif

struct Stage {
    uint4 tokens[TILE_TOKENS][TOKEN_CHUNKS];
    StageWeights weights;
};

typedef Accumulator<TERNARY>::Type Sums[ROW_FRAGMENTS][TOKEN_FRAGMENTS][4];

// An expert's tile is often far from full, so its empty fragments are left out, two at a time.
DEVICE bool is_needed(u32 token, u32 count) { return ROUTING != Grouped || (token & ~15u) < count; }

template <u32 FRAGMENTS> DEVICE void multiply(const Stage& stage, u32 warp_slot, u32 warp_token, u32 count, Sums& sums) {
    if constexpr (FRAGMENTS > 0) {
        if (!is_needed(warp_token + 8 * FRAGMENTS - 1, count)) {
            if constexpr (ROUTING == Grouped) multiply<FRAGMENTS - 2>(stage, warp_slot, warp_token, count, sums);
            return;
        }
        u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            uint4 b[FRAGMENTS];
            UNROLL for (u32 j = 0; j < FRAGMENTS; j++) b[j] = stage.tokens[warp_token + 8 * j + g][(4 * part + t) ^ token_swizzle(g)];
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
                uint4 upper = stage.weights.chunk(warp_slot + 16 * i + g, part, t);
                uint4 lower = stage.weights.chunk(warp_slot + 16 * i + g + 8, part, t);
                UNROLL for (u32 j = 0; j < FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], upper.x, lower.x, upper.y, lower.y, b[j].x, b[j].y);
                UNROLL for (u32 j = 0; j < FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], upper.z, lower.z, upper.w, lower.w, b[j].z, b[j].w);
            }
        }
    }
}

KERNEL(THREADS) gemm(Product product, const uint4* x, const Prepared* prepared, u32 tokens) {
    extern __shared__ uint4 shared[];
    Stage* stages = (Stage*)shared;
    // Neighbouring blocks share the weights, which therefore come from memory once, or else an expert's tokens.
    u32 across = token_tiles<TILE_TOKENS>(tokens), down = gridDim.x / across;
    Tile tile = locate<SLOTS / MATRICES>(product, ROUTING == Grouped ? blockIdx.x % down : blockIdx.x / across);
    u32 warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    u32 warp_slot = warp % ROW_WARPS * 16 * ROW_FRAGMENTS, warp_token = warp / ROW_WARPS * 8 * TOKEN_FRAGMENTS;

    wait_for_inputs();
    TokenTile these = locate_tokens<TILE_TOKENS>(product.routes, ROUTING == Grouped ? blockIdx.x / down : blockIdx.x % across, tokens);
    if (these.count == 0) return;
    u32 inputs[TOKEN_LOADS];
    UNROLL for (u32 i = 0; i < TOKEN_LOADS; i++) inputs[i] = these.input((i * THREADS + threadIdx.x) / TOKEN_CHUNKS);
    auto row_start = [&](u32 slot) {
        const char* matrix = slot / 8 % 2 ? tile.of[MATRICES - 1].weights : tile.of[0].weights;
        return matrix + row_offset(tile, these.expert, tile.first_row + row_of(slot));
    };
    auto exists = [&](u32 slot) { return tile.first_row + row_of(slot) < tile.rows; };

    auto fetch = [&](u32 step) {
        Stage& stage = stages[step % STAGES];
        if (step < STEPS) {
            UNROLL for (u32 i = 0; i < TOKEN_LOADS; i++) {
                u32 token = (i * THREADS + threadIdx.x) / TOKEN_CHUNKS, chunk = threadIdx.x % TOKEN_CHUNKS;
                const uint4* from = x + ((u64)inputs[i] * STEPS + step) * TOKEN_CHUNKS + chunk;
                if (is_needed(token, these.count)) start_copy(&stage.tokens[token][chunk ^ token_swizzle(token)], from, token < these.count);
            }
            UNROLL for (u32 first = 0; first < SLOTS * WEIGHT_CHUNKS; first += THREADS) {
                u32 slot = (first + threadIdx.x) / WEIGHT_CHUNKS, chunk = (first + threadIdx.x) % WEIGHT_CHUNKS;
                if (SLOTS * WEIGHT_CHUNKS % THREADS != 0 && slot >= SLOTS) break;
                const uint4* from = (const uint4*)row_start(slot) + step * WEIGHT_CHUNKS + chunk;
                start_copy(&stage.weights.chunks[slot][chunk ^ weight_swizzle(slot)], from, exists(slot));
            }
#if AFFINE
            UNROLL for (u32 first = 0; first < SLOTS * STEP_GROUPS; first += THREADS) {
                u32 slot = (first + threadIdx.x) / STEP_GROUPS, group = threadIdx.x % STEP_GROUPS;
                if (SLOTS * STEP_GROUPS % THREADS != 0 && slot >= SLOTS) break;
                start_small_copy(&stage.weights.scalings[group][slot], scalings_of(row_start(slot)) + step * STEP_GROUPS + group, exists(slot));
            }
#endif
        }
        end_copy_group();
    };

    UNROLL for (u32 step = 0; step < STAGES - 1; step++) fetch(step);
    Sums sums = {};
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // This stage has arrived for everyone, and the last one is free to be refilled.
        fetch(step + STAGES - 1);
        multiply<TOKEN_FRAGMENTS>(stages[step % STAGES], warp_slot, warp_token, these.count, sums);
    }

    UNROLL for (u32 column = 0; column < 2 * TOKEN_FRAGMENTS; column++) {
        u32 j = column / 2, in_tile = warp_token + 8 * j + 2 * t + column % 2;
        if (in_tile >= these.count) continue;
        u32 token = these.output(in_tile);
        Prepared input = prepared[token / SHARING];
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
            store(tile, token, row(result), mine, input.step / GAIN, addends[result]);
        }
    }
}
