// What `gemm.cu` holds in shared memory for one step along the columns. Weights are the A operand and tokens are B, so
// codes stay packed until they are in registers. Defines: WEIGHT, AFFINE, and the tiling: a warp takes ROW_FRAGMENTS by
// TOKEN_FRAGMENTS fragments of 16 by 8, and a block has ROW_WARPS by TOKEN_WARPS warps.
//
// A part of a step is what two instructions use up. Of packed weights, lane 4g + t takes quarter t of a row's step in one
// wide load. A sum does not care about the order of its columns, and `prepare_input` gives the tokens the same.

constexpr bool TERNARY = same_type<WEIGHT, ternary>;
constexpr u32 THREADS = ROW_WARPS * TOKEN_WARPS * WARP;
constexpr u32 SLOTS = 16 * ROW_FRAGMENTS * ROW_WARPS;
constexpr u32 TILE_TOKENS = 8 * TOKEN_FRAGMENTS * TOKEN_WARPS;
constexpr u32 STEP_COLS = TERNARY || AFFINE ? 128 : 64, STEPS = PADDED_COLS / STEP_COLS;
constexpr u32 PARTS = AFFINE ? 4 : 2, TOKEN_CHUNKS = 4 * PARTS;

template <bool INTEGER> struct Accumulator { typedef float Type; };
template <> struct Accumulator<true> { typedef int Type; };
typedef Accumulator<TERNARY>::Type Total;
typedef Total Sums[ROW_FRAGMENTS][TOKEN_FRAGMENTS][4];

// A gate puts its first matrix in the upper half of each fragment and its second in the lower.
DEVICE u32 row_of(u32 slot) { return MATRICES == 2 ? slot / 16 * 8 + slot % 8 : slot; }
DEVICE u32 slot_of(u32 row, u32 matrix) { return MATRICES == 2 ? row / 8 * 16 + 8 * matrix + row % 8 : row; }

DEVICE u32 warp_slot() { return threadIdx.x / WARP % ROW_WARPS * 16 * ROW_FRAGMENTS; }
DEVICE u32 warp_token() { return threadIdx.x / WARP / ROW_WARPS * 8 * TOKEN_FRAGMENTS; }

typedef Swizzled<TILE_TOKENS, TOKEN_CHUNKS> TokenPanels;

#if AFFINE
constexpr u32 WEIGHT_CHUNKS = CODE_BITS, STEP_SCALINGS = STEP_COLS / SCALING_COLS, SCALING_BYTES = STEP_SCALINGS * sizeof(Scaling);
constexpr float GAIN = F16_GAIN;
#else
constexpr u32 WEIGHT_CHUNKS = TERNARY ? 2 : 8, SCALING_BYTES = 0;
constexpr float GAIN = 1.0f;
#endif

// A stage is the tokens, each slot's weights, and each slot's scalings.
constexpr u32 SLOT_BYTES = 16 * WEIGHT_CHUNKS;
constexpr u32 WEIGHTS_AT = TokenPanels::BYTES, SCALINGS_AT = WEIGHTS_AT + SLOTS * SLOT_BYTES;
constexpr u32 STAGE_BYTES = div_ceil(SCALINGS_AT + SLOTS * SCALING_BYTES, 1024) * 1024;

// Rows of a whole line are swizzled as the tokens are.
DEVICE u32 weight_at(u32 slot, u32 byte) { return WEIGHTS_AT + slot * SLOT_BYTES + (SLOT_BYTES == 128 ? byte ^ slot % 8 * 16 : byte); }

// One part of one fragment, as the A of its two instructions.
struct Operands { uint4 first, second; };

#if AFFINE
// Codes count from their middle. From zero, the scale's term and the bias would cancel, and their roundings would not.
constexpr u32 MIDDLE = TABLED ? LEVELS[2] & 255 : 1 << (CODE_BITS - 1);

// This lane's quarter of one row.
struct Quarter {
    // Where in a stage that of its first row has its codes, in two pieces, and its scaling.
    struct Place {
        u32 slot = warp_slot() + threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        u32 first = kept(weight_at(slot, 4 * LOW_BITS * t));
        u32 rest = weight_at(slot, HIGH_BITS > 0 ? 16 * LOW_BITS + 4 * HIGH_BITS * t : 4 * LOW_BITS * t + 16);
        u32 scaling = kept(SCALINGS_AT + slot * SCALING_BYTES + t * UNIT_COLS / SCALING_COLS * (u32)sizeof(Scaling));
    };

    u32 words[CODE_BITS];
    // Each twice over, as f16.
    u32 scales[UNIT_GROUPS], biases[UNIT_GROUPS];

    // Of the row `later` slots after the first.
    __device__ void load(Shared stage, const Place& place, u32 later) {
        constexpr u32 FIRST = least_of(LOW_BITS, 4);
        Scaling scaling;
        load_shared<SCALING_WORDS>(scaling.words, stage + place.scaling + later * SCALING_BYTES);
        load_shared<FIRST>(words, stage + place.first + later * SLOT_BYTES);
        load_shared<CODE_BITS - FIRST>(words + FIRST, stage + place.rest + later * SLOT_BYTES);
        UNROLL for (u32 group = 0; group < UNIT_GROUPS; group++) {
            Terms terms = scaling.terms(place.t, group);
            float scale = terms.scale * GAIN, bias = terms.bias * GAIN + MIDDLE * scale;
            scales[group] = pack_f16(scale, scale), biases[group] = pack_f16(bias, bias);
        }
    }

    // The two codes under `mask` as f16 weights. With the exponent of `offset`, a code's last bit counts as one.
    __device__ u32 pair(u32 group, u32 codes, u32 mask, u32 offset) const {
        u32 raised, exact, weights;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(raised) : "r"(codes), "r"(mask), "r"(offset));
        asm("sub.f16x2 %0, %1, %2;" : "=r"(exact) : "r"(raised), "r"(offset + MIDDLE * (mask & ~(mask << 1))));
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(weights) : "r"(exact), "r"(scales[group]), "r"(biases[group]));
        return weights;
    }

    // Each quad of columns comes out in the order 0, 2, 1, 3.
    __device__ uint4 part(u32 index) const {
        constexpr u32 AT_1024 = 0x64006400, AT_64 = 0x54005400;
        u32 group = index * UNIT_GROUPS / 4;
        if constexpr (CODE_BITS == 4 && !TABLED) {
            u32 even = words[index], odd = even >> 8;
            return {pair(group, even, 0x000f000f, AT_1024), pair(group, odd, 0x000f000f, AT_1024),
                    pair(group, even, 0x00f000f0, AT_64), pair(group, odd, 0x00f000f0, AT_64)};
        }
        uint2 codes = octet_of(words, words + LOW_BITS, index);
        return {pair(group, codes.x, 0x00ff00ff, AT_1024), pair(group, codes.x >> 8, 0x00ff00ff, AT_1024),
                pair(group, codes.y, 0x00ff00ff, AT_1024), pair(group, codes.y >> 8, 0x00ff00ff, AT_1024)};
    }
};
#else
struct Quarter {
    struct Place { u32 codes = kept(weight_at(warp_slot() + threadIdx.x % WARP / 4, threadIdx.x % 4 * 8)); };

    u32 words[2];

    __device__ void load(Shared stage, const Place& place, u32 later) { load_shared<2>(words, stage + place.codes + later * SLOT_BYTES); }

    __device__ uint4 part(u32 index) const {
        u32 word = words[index];
        return {word & 0x03030303, word >> 2 & 0x03030303, word >> 4 & 0x03030303, word >> 6 & 0x03030303};
    }
};
#endif

// The warp's weights for one step.
struct PackedWeights {
    const Quarter::Place place = {};
    // Rows g and g + 8 of each fragment.
    Quarter rows[2 * ROW_FRAGMENTS];

    __device__ void load(Shared stage) { UNROLL for (u32 i = 0; i < 2 * ROW_FRAGMENTS; i++) rows[i].load(stage, place, 8 * i); }

    __device__ Operands part(u32 fragment, u32 index) const {
        uint4 upper = rows[2 * fragment].part(index), lower = rows[2 * fragment + 1].part(index);
        return {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
    }
};

struct FloatWeights {
    const u32 place = kept(weight_at(warp_slot() + threadIdx.x % 16, threadIdx.x % WARP / 16 * 16));
    Shared stage;

    __device__ void load(Shared next) { stage = next; }

    __device__ Operands part(u32 fragment, u32 index) const {
        auto at = [&](u32 half) { return stage + (place ^ (2 * index + half) * 32) + 16 * fragment * SLOT_BYTES; };
        return {load_matrices<false>(at(0)), load_matrices<false>(at(1))};
    }
};

template <bool PACKED> struct WarpWeightsOf : PackedWeights {};
template <> struct WarpWeightsOf<false> : FloatWeights {};
typedef WarpWeightsOf<TERNARY || AFFINE> WarpWeights;
