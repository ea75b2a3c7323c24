// How a block of `ring_gemv.cu` narrows its tokens, and how shared memory holds them. A warp takes spans of one token, and a
// lane a quad of each. Defines: NARROW; BY_UNITS and IN_PAIRS, which `ring_sums.cuh` explains.
//
// For ternary weights a token is int8, with one step. Otherwise it is 16 bits with a step for each span, so that no warp
// waits for another. The norm's root is applied last.

// A lone token has columns of the instruction to spare, so beside 16-bit weights a second one has what rounding left over.
constexpr u32 HALVES = DENSE && TOKENS == 1 ? 2 : 1, COLUMNS = TOKENS * HALVES;
// The padding puts neighbouring tokens in different banks.
constexpr u32 SPAN_INPUT_BYTES = TERNARY ? SPAN_COLS : 2 * SPAN_COLS, INPUT_PITCH = INPUT_SPANS * SPAN_INPUT_BYTES + (TERNARY ? 16 : 64);
// The warps that take a token, the spans that each takes, and those whose loads are in flight together.
// The quads that a lane has in flight.
constexpr u32 LOADS = 8;
constexpr u32 READERS = WARPS / TOKENS, TURNS = div_ceil(INPUT_SPANS, READERS), BATCH = div_ceil(TURNS, div_ceil(TURNS, LOADS / (1 + NORM)));

#if BY_UNITS
// What the products of a group's codes are multiplied by, and what its bias is.
struct alignas(8) GroupTerms { float step, sum; };
constexpr u32 SPAN_GROUPS = IN_PAIRS ? 2 : 4 * UNIT_GROUPS;
struct SpanTerms { GroupTerms groups[TOKENS][SPAN_GROUPS]; };
#else
struct alignas(8) SpanTerms { float steps[greatest_of(COLUMNS, 2)]; };
#endif

struct alignas(16) Inputs {
    char columns[COLUMNS][INPUT_PITCH];
    SpanTerms terms[TERNARY ? 1 : INPUT_SPANS];
    RowStatistics statistics[WARPS];
};
static_assert(sizeof(Inputs) <= INPUT_BYTES);

// What a warp passes on to the finishers about its token.
struct TokenNote {
    // Its part of the sum of squares. With ternary weights, it is that of the sum of the codes.
    float part;
    // Of the int8 codes.
    float step;
};

// This lane's quads of a batch of turns.
struct Quads {
    u32 first_span;
    Pack<INPUT, 4> stored[BATCH];
    Quad weights[BATCH];
    float shares[BATCH];

    // `row` is that of the input.
    __device__ Quads(const Link& link, u64 row, u32 panel, u32 first_turn) : first_span(first_turn * READERS + threadIdx.x / WARP % READERS) {
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            u32 side = SIDE_BY_SIDE > 1 ? least_of(span(i) / ROW_SPANS, CHOSEN - 1) : 0;
            u32 col = has(i) ? (panel * INPUT_SPANS + span(i) - side * ROW_SPANS) * SPAN_COLS + threadIdx.x % WARP * 4 : PADDED_COLS;
            stored[i] = load_pack<4, COLS>(link.x + (row * SIDE_BY_SIDE + side) * COLS, col);
            weights[i] = load_norm(link.norm, col);
            shares[i] = ROUTING == Mixed ? link.product.routes.shares[row * CHOSEN + side] : 1.0f;
        }
    }

    __device__ u32 span(u32 i) const { return first_span + i * READERS; }
    __device__ bool has(u32 i) const { return INPUT_SPANS % (BATCH * READERS) == 0 || span(i) < INPUT_SPANS; }
};

// The whole warp takes part.
DEVICE float largest_of_span(Quad x) {
    float largest = fmaxf(fmaxf(fabsf(x.at[0]), fabsf(x.at[1])), fmaxf(fabsf(x.at[2]), fabsf(x.at[3])));
    return __uint_as_float(warp_max(__float_as_uint(fmaxf(largest, 0x1p-80f))));
}

#if BY_UNITS
// A span has the first quads of its octets and then the second ones. In each, a unit has its high bytes and then its low ones.
// `share` multiplies the span's sums. A NaN goes on through its group's sum.
DEVICE void narrow_span(Inputs& inputs, u32 token, u32 span, Quad x, float share, bool exists) {
    constexpr u32 LANES = WARP / SPAN_GROUPS;
    constexpr float CODE_GAIN = CodedQuarter::IN_NIBBLES ? 16.0f : 1.0f;
    u32 lane = threadIdx.x % WARP;
    float largest = largest_of_span(x), sum = warp_reduce<LANES>((x.at[0] + x.at[1]) + (x.at[2] + x.at[3]), Sum());
    uint2 bytes = fixed_quad(x.at, __fdividef(FULL_SCALE, largest));
    u32* words = (u32*)(inputs.columns[token] + span * SPAN_INPUT_BYTES) + lane % 2 * 32 + lane / 8 * 8 + lane / 2 % 4;
    if (exists) words[0] = bytes.x, words[4] = bytes.y;
    if (exists && lane % LANES == 0) inputs.terms[span].groups[token][lane / LANES] = {largest * share * (1.0f / FULL_SCALE / CODE_GAIN), sum * share};
}
#else
// Rounds a quad, stores it where `quarter.cuh` wants it, and returns what is left over.
DEVICE Quad store_quad(char* column, u32 span, Quad x, bool exists) {
    u32 lane = threadIdx.x % WARP, octet = DENSE ? lane / 2 : lane / 2 % 4 * 4 + lane / 8;
    Pack<NARROW, 4> narrow;
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 from = AFFINE ? i / 2 + i % 2 * 2 : i;
        narrow.at[i] = round_to<NARROW>(x.at[from]);
        x.at[from] -= to_float(narrow.at[i]);
    }
    if (exists) *(Pack<NARROW, 4>*)(column + span * SPAN_INPUT_BYTES + 16 * octet + lane % 2 * 8) = narrow;
    return x;
}

// `share` multiplies the span's sums.
DEVICE void narrow_span(Inputs& inputs, u32 token, u32 span, Quad x, float share, bool exists) {
    // A power of two brings the span within the range of f16 without rounding anything.
    u32 lane = threadIdx.x % WARP, exponent = __float_as_uint(largest_of_span(x)) & 0x7f800000;
    UNROLL for (float& element : x.at) element *= __uint_as_float(((2u * 127 + 14) << 23) - exponent);
    UNROLL for (u32 half = 0; half < HALVES; half++) x = store_quad(inputs.columns[token + half], span, x, exists);
    if (exists && lane < HALVES) inputs.terms[span].steps[token + lane] = __uint_as_float(exponent - (14 << 23)) * share;
}
#endif

DEVICE void narrow_token(Inputs& inputs, const Link& link, u32 token, u64 row, u32 panel, TokenNote& note) {
    float squares = 0.0f;
    _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; turn += BATCH) {
        const Quads quads(link, row, panel, turn);
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            Quad quad;
            UNROLL for (u32 j = 0; j < 4; j++) {
                quad.at[j] = to_float(quads.stored[i].at[j]);
                if constexpr (NORM) squares += quad.at[j] * quad.at[j], quad.at[j] *= quads.weights[i].at[j];
            }
            narrow_span(inputs, token, quads.span(i), quad, quads.shares[i], quads.has(i));
        }
    }
    if constexpr (NORM) note.part = (panel > 0 ? note.part : 0.0f) + warp_reduce(squares, Sum());
}

// All the warps that multiply take part. A token that does not fit in their registers is read twice.
DEVICE TokenNote quantize_token(Inputs& inputs, const Link& link, u32 token, u64 row) {
    static_assert(!TERNARY || PANELS == 1);
    u32 lane = threadIdx.x % WARP;
    RowStatistics statistics = {};
    Quad weighted[BATCH];
    auto weigh = [&](RowStatistics& into, u32 turn) {
        const Quads quads(link, row, 0, turn);
        UNROLL for (u32 i = 0; i < BATCH; i++) weighted[i] = into.weigh(quads.stored[i], quads.weights[i]);
    };
    _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; turn += BATCH) weigh(statistics, turn);
    auto largest_of_warp = [](float largest) { return __uint_as_float(warp_max(__float_as_uint(largest))); };
    statistics = {warp_reduce(statistics.squares, Sum()), largest_of_warp(statistics.largest)};
    if (lane == 0) inputs.statistics[threadIdx.x / WARP] = statistics;
    sync_multipliers();
    statistics = inputs.statistics[token * READERS + lane % READERS];
    statistics = {warp_reduce<READERS>(statistics.squares, Sum()), largest_of_warp(statistics.largest)};

    float inverse_root = statistics.inverse_root(link.eps), scale = int8_scale(statistics.largest * inverse_root) * inverse_root;
    int code_sum = 0;
    // The last batch is still at hand, so they go backwards.
    _Pragma("unroll 1") for (int turn = (TURNS - 1) / BATCH * BATCH; turn >= 0; turn -= BATCH) {
        if (RowStatistics unused = {}; turn + BATCH < TURNS) weigh(unused, turn);
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            u32 codes = quantize_quad(weighted[i], scale), span = (turn + i) * READERS + threadIdx.x / WARP % READERS;
            code_sum = dot4(0x01010101, codes, code_sum);
            if (span < INPUT_SPANS) ((u32*)inputs.columns[token])[span * WARP + lane] = codes;
        }
    }
    return {(float)warp_sum(code_sum), inverse_root / scale};
}
