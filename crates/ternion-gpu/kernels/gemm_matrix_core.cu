// Many tokens times ternary, affine, E4M3, f16 or bf16 weights, on AMD's matrix instructions, after `prepare_input`.
// Tokens are the A operand and weights are B, so a lane ends up with one weight row, and its neighbours store beside it.
// A wave takes two fragments of weights and all of the block's tokens. Ternary weights stay packed until they are in
// registers, and other codes become f16 on their way to the LDS. Defines: WAVES, TILE_TOKENS.
//
// A step is eight 16-byte chunks of each token. The next one travels into registers while this one is multiplied.

constexpr bool TERNARY = same_type<WEIGHT, ternary>;
constexpr u32 THREADS = WAVES * WAVE;
constexpr u32 SLOTS = 2 * FRAGMENT * WAVES;
constexpr u32 TOKEN_FRAGMENTS = TILE_TOKENS / FRAGMENT;
constexpr u32 WEIGHT_CHUNKS = TERNARY ? 2 : 8;
constexpr u32 STEP_COLS = TERNARY ? 128 : 64;
constexpr u32 STEPS = PADDED_COLS / STEP_COLS;
constexpr u32 TOKEN_LOADS = TILE_TOKENS * 8 / THREADS, WEIGHT_LOADS = SLOTS * WEIGHT_CHUNKS / THREADS;
static_assert(TILE_TOKENS * 8 % THREADS == 0);

template <class T> struct Arithmetic { typedef T Element; typedef FloatSums Sums; };
template <> struct Arithmetic<ternary> { typedef i8 Element; typedef IntegerSums Sums; };
template <> struct Arithmetic<affine> : Arithmetic<f16> {};
template <> struct Arithmetic<e4m3> : Arithmetic<f16> {};
typedef Arithmetic<WEIGHT>::Element Element;
constexpr u32 SPAN_CHUNKS = SPAN<Element> * sizeof(Element) / sizeof(Chunk);

// One chunk of a row on its way to the LDS.
#if AFFINE || FP8
constexpr float GAIN = WIDENED_GAIN;

struct Incoming {
    CodedOctet weights;

    __device__ void load(const char* row, u32 chunk) { weights.load(row, 8 * chunk); }

    __device__ Chunk staged() const {
        Pack<f16, 8> narrow;
        UNROLL for (u32 i = 0; i < 8; i++) narrow.at[i] = round_to_f16(weights[i] * GAIN);
        return __builtin_bit_cast(Chunk, narrow);
    }
};
#else
constexpr float GAIN = 1.0f;

struct Incoming {
    Chunk weights;

    __device__ void load(const char* row, u32 chunk) { weights = ((const Chunk*)row)[chunk]; }
    __device__ Chunk staged() const { return weights; }
};
#endif

// A gate gives a wave the same rows of its two matrices, so that one lane ends up with both sums.
DEVICE u32 row_of(u32 slot) { return MATRICES == 2 ? slot / (2 * FRAGMENT) * FRAGMENT + slot % FRAGMENT : slot; }

DEVICE Operand<Element> weight_operand(const Chunk* row, u32 span) {
    if constexpr (TERNARY) {
        u32 first = first_element<i8>();
        u32 codes = ((const u32*)row)[span * SPAN<i8> / 16 + first / 16] >> first % 16 / 2;
        Pack<u32, sizeof(Operand<Element>) / 4> words;
        UNROLL for (u32 i = 0; i < DEPTH<i8> / 4; i++) words.at[i] = codes >> 2 * i & 0x03030303;
        return __builtin_bit_cast(Operand<Element>, words);
    } else {
        return load_operand<Element>(row + span * SPAN_CHUNKS);
    }
}

KERNEL(THREADS) gemm_matrix_core(Product product, const Chunk* x, const Prepared* prepared, u32 tokens) {
    // Each row has one spare chunk, so that neighbouring rows lie in different banks.
    __shared__ Chunk staged_tokens[TILE_TOKENS][8 + 1], staged_weights[SLOTS][WEIGHT_CHUNKS + 1];
    // Neighbouring blocks share weights, which therefore come from memory once.
    u32 across = token_tiles<TILE_TOKENS>(tokens);
    Tile tile = locate<SLOTS / MATRICES>(product, blockIdx.x / across);
    wait_for_inputs();
    TokenTile these = locate_tokens<TILE_TOKENS>(product.routes, blockIdx.x % across, tokens);
    if (these.count == 0) return;
    u32 my_slot = threadIdx.x / WAVE * 2 * FRAGMENT + lane_in_group();

    // Tokens and rows past the end repeat the last one, and their sums are never stored.
    const Chunk* token_starts[TOKEN_LOADS];
    const char* weight_starts[WEIGHT_LOADS];
    UNROLL for (u32 i = 0; i < TOKEN_LOADS; i++) {
        u64 token = these.input((i * THREADS + threadIdx.x) / 8);
        token_starts[i] = x + token * STEPS * 8 + threadIdx.x % 8;
    }
    // As values, since choosing between the segments would move them to the stack.
    const char *first_matrix = tile.of[0].weights, *last_matrix = tile.of[MATRICES - 1].weights;
    UNROLL for (u32 i = 0; i < WEIGHT_LOADS; i++) {
        u32 slot = (i * THREADS + threadIdx.x) / WEIGHT_CHUNKS;
        u32 row = least_of(tile.first_row + row_of(slot), tile.rows - 1);
        weight_starts[i] = (slot / FRAGMENT % 2 ? last_matrix : first_matrix) + row_offset(tile, these.expert, row);
    }
    Chunk next_tokens[TOKEN_LOADS];
    Incoming next_weights[WEIGHT_LOADS];
    auto fetch = [&](u32 step) {
        UNROLL for (u32 i = 0; i < TOKEN_LOADS; i++) next_tokens[i] = token_starts[i][step * 8];
        UNROLL for (u32 i = 0; i < WEIGHT_LOADS; i++) {
            next_weights[i].load(weight_starts[i], step * WEIGHT_CHUNKS + threadIdx.x % WEIGHT_CHUNKS);
        }
    };

    fetch(0);
    Arithmetic<WEIGHT>::Sums sums[2][TOKEN_FRAGMENTS] = {};
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        __syncthreads();  // The last step has been read.
        UNROLL for (u32 i = 0; i < TOKEN_LOADS; i++) staged_tokens[(i * THREADS + threadIdx.x) / 8][threadIdx.x % 8] = next_tokens[i];
        UNROLL for (u32 i = 0; i < WEIGHT_LOADS; i++) {
            staged_weights[(i * THREADS + threadIdx.x) / WEIGHT_CHUNKS][threadIdx.x % WEIGHT_CHUNKS] = next_weights[i].staged();
        }
        __syncthreads();  // This one has been written.
        if (step + 1 < STEPS) fetch(step + 1);
        _Pragma("unroll 2") for (u32 span = 0; span < STEP_COLS / SPAN<Element>; span++) {
            Operand<Element> b[2];
            UNROLL for (u32 i = 0; i < 2; i++) b[i] = weight_operand(staged_weights[my_slot + i * FRAGMENT], span);
            UNROLL for (u32 j = 0; j < TOKEN_FRAGMENTS; j++) {
                // An expert's tile is often far from full.
                if (ROUTING == Grouped && j * FRAGMENT >= these.count) continue;
                auto a = load_operand<Element>(&staged_tokens[j * FRAGMENT + lane_in_group()][span * SPAN_CHUNKS]);
                UNROLL for (u32 i = 0; i < 2; i++) multiply_add(sums[i][j], a, b[i]);
            }
        }
    }

    UNROLL for (u32 at = 0; at < SUMS * TOKEN_FRAGMENTS; at++) {
        u32 in_tile = at / SUMS * FRAGMENT + row_of_sum(at % SUMS);
        if (in_tile >= these.count) continue;
        u32 token = these.output(in_tile);
        Prepared input = prepared[token / SHARING];
        UNROLL for (u32 result = 0; result < 2 / MATRICES; result++) {
            u32 row = tile.first_row + row_of(my_slot + result * FRAGMENT);
            PerMatrix mine;
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                mine.at[matrix] = sums[result + matrix][at / SUMS][at % SUMS] - (TERNARY ? input.code_sum : 0);
            }
            store(tile, token, row, mine, input.step / GAIN, load_terms(tile, these.expert, token, row));
        }
    }
}
