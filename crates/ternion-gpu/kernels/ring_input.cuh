// How a block of `ring_gemv.cu` narrows its tokens, and how shared memory holds them. A warp takes spans of one token, and a
// lane a quad of each. Defines: NARROW; BY_UNITS and IN_PAIRS, which `ring_sums.cuh` explains; GATED, with GATING, its
// activation, and HEAD_COLS, those under its norm or zero.
//
// For ternary weights a token is int8, with one step. Otherwise it is 16 bits with a step for each span, so that no warp
// waits for another. The norm's root is applied last.

// A lone token has columns of the instruction to spare, so beside 16-bit weights a second one has what rounding left over.
constexpr u32 HALVES = DENSE && TOKENS == 1 ? 2 : 1, COLUMNS = TOKENS * HALVES;
// The padding puts neighbouring tokens in different banks.
constexpr u32 SPAN_INPUT_BYTES = TERNARY ? SPAN_COLS : 2 * SPAN_COLS, INPUT_PITCH = INPUT_SPANS * SPAN_INPUT_BYTES + (TERNARY ? 16 : 64);
// The registers that a lane has for loads in flight, and those that each span takes.
constexpr u32 LOAD_WORDS = ADAPTED || TERNARY ? 42 : 32, SPAN_WORDS = 4 * (1 + NORM + GATED) + ADAPTED * sizeof(ADAPTER);
// The warps that take a token, the spans that each takes, and those whose loads are in flight together.
constexpr u32 READERS = WARPS / TOKENS, TURNS = div_ceil(INPUT_SPANS, READERS);
constexpr u32 BATCH = ROTATED ? 2 : div_ceil(TURNS, div_ceil(TURNS, LOAD_WORDS / SPAN_WORDS));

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
    // With adapters, `largest` has the warp's part of the block's inner column instead.
    RowStatistics statistics[WARPS];
    StagedSpans staged;
};
static_assert(sizeof(Inputs) <= INPUT_BYTES);

// What a warp passes on to the finishers about its token.
struct TokenNote {
    // Its part of the sum of squares. With ternary weights, it is that of the sum of the codes.
    float part;
    // Of the int8 codes.
    float step;
};

// What a link's input is multiplied by would otherwise come from memory only once the input is there. All the warps that multiply
// take part, and the blocks share the work.
DEVICE void prefetch_vectors(const Link& link) {
    u32 col = (threadIdx.x * GRID_BLOCKS + blockIdx.x) * 16;
    if (NORM && col < COLS) prefetch(link.norm + col);
    if (HEAD_COLS > 0 && col < HEAD_COLS) prefetch(link.gating.norm + col);
    if (SIGNED && col < COLS) prefetch(link.change.signs + col);
    if (REORDERED && col < COLS && col % SPAN_COLS == 0) prefetch(link.change.order + col);
}

// This lane's quads of a batch of turns.
struct Quads {
    u32 first_span;
    Pack<INPUT, 4> stored[BATCH];
    Quad weights[BATCH], gates[BATCH], signs[BATCH], head_weights;
    AdapterRun<4> downs[BATCH];
    float shares[BATCH];

    // `row` is that of the input, which need not be there until `enter` returns.
    template <class Enter> __device__ Quads(const Link& link, u64 row, u32 panel, u32 first_turn, Enter enter, const InnerColumn* inner = nullptr)
        : first_span(first_turn * READERS + threadIdx.x / WARP % READERS) {
        auto side = [&](u32 i) { return SIDE_BY_SIDE > 1 ? least_of(span(i) / ROW_SPANS, CHOSEN - 1) : 0; };
        u32 cols[BATCH];
        if (HEAD_COLS > 0) head_weights = *(const Quad*)(link.gating.norm + threadIdx.x * 4 % greatest_of(HEAD_COLS, 4));
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            if (SIGNED) signs[i] = load_pack<4, COLS>(link.change.signs, span(i) * SPAN_COLS + threadIdx.x % WARP * 4);
            u32 first = (panel * INPUT_SPANS + span(i) - side(i) * ROW_SPANS) * SPAN_COLS;
            if (REORDERED && has(i)) first = link.change.order[first];
            cols[i] = has(i) ? first + threadIdx.x % WARP * 4 : PADDED_COLS;
            if (ROTATED) weights[i] = load_norm(link.norm, cols[i]);
        }
        enter();
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            stored[i] = load_pack<4, COLS>(link.x + (row * SIDE_BY_SIDE + side(i)) * COLS, cols[i]);
            shares[i] = ROUTING == Mixed ? link.product.routes.shares[row * CHOSEN + side(i)] : 1.0f;
        }
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            if (!ROTATED) weights[i] = load_norm(link.norm, cols[i]);
            if (GATED) gates[i] = load_pack<4, COLS>(link.gating.gate + row * COLS, cols[i]);
            if (ADAPTED) downs[i] = inner->load(cols[i]);
        }
    }

    __device__ u32 span(u32 i) const { return first_span + i * READERS; }
    __device__ bool has(u32 i) const { return INPUT_SPANS % (BATCH * READERS) == 0 || span(i) < INPUT_SPANS; }

    // After any gating and the norm's weights. It adds to the lane's sum of `squares`. The whole warp takes part.
    __device__ Quad weighted(const Link& link, u32 i, float& squares) const {
        Quad x;
        UNROLL for (u32 j = 0; j < 4; j++) x.at[j] = to_float(stored[i].at[j]);
        if constexpr (HEAD_COLS > 0) {
            float of_lane = (x.at[0] * x.at[0] + x.at[1] * x.at[1]) + (x.at[2] * x.at[2] + x.at[3] * x.at[3]);
            // A head past the row's end has only zeros, and must keep them even with no eps.
            float inverse_root = rsqrtf(fmaxf(link.gating.eps, 0x1p-126f) + warp_reduce<HEAD_COLS / 4>(of_lane, Sum()) / greatest_of(HEAD_COLS, 1));
            UNROLL for (u32 j = 0; j < 4; j++) x.at[j] *= inverse_root * head_weights.at[j];
        }
        if (GATED) UNROLL for (u32 j = 0; j < 4; j++) x.at[j] *= GATING == Sigmoid ? logistic(gates[i].at[j]) : activate<GATING>(gates[i].at[j]);
        if (NORM) UNROLL for (u32 j = 0; j < 4; j++) squares += x.at[j] * x.at[j], x.at[j] *= weights[i].at[j];
        return x;
    }
};

// The whole warp takes part.
DEVICE float largest_of_span(Quad x) {
    float largest = fmaxf(fmaxf(fabsf(x.at[0]), fabsf(x.at[1])), fmaxf(fabsf(x.at[2]), fabsf(x.at[3])));
    return __uint_as_float(warp_max(__float_as_uint(fmaxf(largest, 0x1p-80f))));
}

#if BY_UNITS
// As `fixed_quad` does, with the largest magnitude at full scale, in the fewest of NVIDIA's instructions.
DEVICE uint2 fixed_bytes(Quad x, float largest) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(largest));
    auto fixed = [&](u32 i) { return __float_as_uint(x.at[i] * (inverse * FULL_SCALE) + (0x1.8p23f + 128.0f)); };
    u32 first = __byte_perm(fixed(0), fixed(1), 0x4051), second = __byte_perm(fixed(2), fixed(3), 0x4051);
    return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632) ^ 0x80808080};
}

// A span has the first quads of its octets and then the second ones. In each, a unit has its high bytes and then its low ones.
// `share` multiplies the span's sums. A NaN goes on through its group's sum.
DEVICE void narrow_span(Inputs& inputs, u32 token, u32 span, Quad x, float share, bool exists) {
    constexpr u32 LANES = WARP / SPAN_GROUPS;
    constexpr float CODE_GAIN = CodedQuarter::IN_NIBBLES ? 16.0f : 1.0f;
    u32 lane = threadIdx.x % WARP;
    float largest = largest_of_span(x), sum = warp_reduce<LANES>((x.at[0] + x.at[1]) + (x.at[2] + x.at[3]), Sum());
    uint2 bytes = fixed_bytes(x, largest);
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

// All the warps that multiply take part, and `enter` the link only once the first batch's order and signs are on their way. Each later
// batch's loads are on their way while the last one's spans are mixed.
template <class Enter> DEVICE void narrow_rotated_token(Inputs& inputs, const Link& link, const SpanTransform& transform, TokenNote& note, Enter enter) {
    float squares = 0.0f;
    Quads quads(link, 0, 0, 0, enter);
    _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; turn += BATCH) {
        Quad x[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            x[i] = quads.weighted(link, i, squares);
            if (SIGNED) UNROLL for (u32 j = 0; j < 4; j++) x[i].at[j] *= quads.signs[i].at[j];
        }
        if (turn + BATCH < TURNS) quads = Quads(link, 0, 0, turn + BATCH, [] {});
        UNROLL for (Quad& quad : x) quad = transform(quad);
        if (turn > 0) sync_multipliers();  // The last batch has been mixed.
        UNROLL for (u32 i = 0; i < BATCH; i++) inputs.staged[i * WARPS + threadIdx.x / WARP][threadIdx.x % WARP] = x[i];
        sync_multipliers();
        if (turn * WARPS + warp_index() / MixedSpans::APART * ROTATED_SPANS >= INPUT_SPANS) break;
        const MixedSpans mixed(inputs.staged);
        UNROLL for (u32 i = 0; i < 2; i++) narrow_span(inputs, 0, turn * WARPS + mixed.span(i), mixed.quads[i], rsqrtf(ROTATED_SPANS * SPAN_COLS), true);
    }
    if constexpr (NORM) note.part = warp_reduce(squares, Sum());
}

DEVICE void narrow_token(Inputs& inputs, const Link& link, const InnerColumn& column, u32 token, u64 row, u32 panel, TokenNote& note) {
    float squares = 0.0f, inner = 0.0f;
    _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; turn += BATCH) {
        const Quads quads(link, row, panel, turn, [] {}, &column);
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            Quad x = quads.weighted(link, i, squares);
            if (ADAPTED) UNROLL for (u32 j = 0; j < 4; j++) inner += x.at[j] * quads.downs[i][j];
            narrow_span(inputs, token, quads.span(i), x, quads.shares[i], quads.has(i));
        }
    }
    if constexpr (NORM) note.part = (panel > 0 ? note.part : 0.0f) + warp_reduce(squares, Sum());
    if constexpr (ADAPTED) {
        inner = warp_reduce(inner, Sum());
        if (threadIdx.x % WARP == 0) inputs.statistics[threadIdx.x / WARP] = {note.part, inner};
    }
}

// One warp calls it, once all have narrowed their spans.
DEVICE void post_inner_column(const Inputs& inputs, const Link& link, float factor, u32* word) {
    RowStatistics part = inputs.statistics[threadIdx.x % WARPS], all = {warp_reduce<WARPS>(part.squares, Sum()), warp_reduce<WARPS>(part.largest, Sum())};
    if (threadIdx.x == 0) post(word, all.largest * factor * all.inverse_root(link.eps));
}

// All the warps that multiply take part. A token that does not fit in their registers is read twice.
DEVICE TokenNote quantize_token(Inputs& inputs, const Link& link, u32 token, u64 row) {
    static_assert(!TERNARY || PANELS == 1);
    u32 lane = threadIdx.x % WARP;
    RowStatistics statistics = {};
    Quad weighted[BATCH];
    auto weigh = [&](RowStatistics& into, u32 turn) {
        const Quads quads(link, row, 0, turn, [] {});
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
