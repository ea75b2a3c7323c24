// The warps of `ring_gemv.cu` that multiply. The slots are the instruction's rows, and the tokens its columns.

// What the weights have been multiplied by.
#if FP8
constexpr float GAIN = BLOCKED ? WIDENED_GAIN : E4M3_GAIN;
#else
constexpr float GAIN = AFFINE && !BY_UNITS ? F16_GAIN : 1.0f;
#endif

// This lane's quarters of its two slots.
template <class Row> struct SpanWeights {
    Row rows[2];

    __device__ SpanWeights(Shared piece, u32 span) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            Shared slot = piece + slot_at(slot_in(0, lane_row())) + half * slot_at(slot_in(1, 0));
            auto codes = [&](u32 plane, u32 words) { return slot + span * SPAN_BYTES + plane + threadIdx.x % 4 * 4 * words; };
            rows[half].load(codes, slot + SCALINGS_AT + span * SPAN_SCALING_BYTES);
        }
    }
};

// What the warps leave for the finishers of one tile.
struct TileSums {
    // The spare places put the columns of neighbouring lanes in different banks.
    float of[WARPS][COLUMNS][16 + 4];
    // Each warp's `TokenNote`.
    alignas(16) float parts[WARPS];
    float steps[WARPS];
};
static_assert(sizeof(TileSums) <= SUMS_BYTES);

#if BY_UNITS
// For a few tokens, scaling each weight would take longer than reading it. So codes are multiplied as bytes, and a token takes
// all the columns: 2t has its high bytes in unit t and zeros elsewhere, and 2t + 1 its low ones. Lane 4g + t then gets the
// sums of its own unit, and scales those.
//
// Where two units share their scale, they can share those columns, and tokens go IN_PAIRS. Lane 4g + t then gets the sums of both,
// for token t % 2 of the pair.
struct WarpSums {
    static constexpr u32 TOGETHER = 1 + IN_PAIRS, PASSES = TOKENS / TOGETHER;
    // Fewer would have had a smaller tile.
    static constexpr u32 LEAST_TOKENS = ONE_TILE ? TOKENS / 2 + 1 : 1;
    float sums[PASSES][2] = {};
    // Only the lanes that have a part of that diagonal ever load these.
    uint4 quads[2] = {};

    __device__ void add(Shared piece, u32 span, const Inputs& inputs, u32 input_span, u32 tokens) {
        u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const SpanWeights<CodedQuarter> weights(piece, span);
        // The first quads of two octets, and their second ones.
        uint4 codes[2][2];
        Terms terms[2][UNIT_GROUPS];
        UNROLL for (u32 i = 0; i < 2; i++) {
            uint2 a = weights.rows[0].octet(2 * i), b = weights.rows[1].octet(2 * i), c = weights.rows[0].octet(2 * i + 1), d = weights.rows[1].octet(2 * i + 1);
            codes[i][0] = {a.x, b.x, c.x, d.x}, codes[i][1] = {a.y, b.y, c.y, d.y};
            UNROLL for (u32 group = 0; group < UNIT_GROUPS; group++) terms[i][group] = weights.rows[i].terms(group);
        }
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            u32 token = pass * TOGETHER;
            if (token >= LEAST_TOKENS && token >= tokens) break;
            Shared bytes = place_of(inputs.columns[token + g / 2 % TOGETHER]) + input_span * SPAN_INPUT_BYTES + 16 * (IN_PAIRS ? 2 * t + g % 2 : g);
            UNROLL for (u32 quad = 0; quad < 2; quad++) load_shared_if(quads[quad], bytes + 128 * quad, g / 2 / TOGETHER == t / TOGETHER);
            UNROLL for (u32 group = 0; group < UNIT_GROUPS; group++) {
                int first[4] = {}, second[4] = {};
                UNROLL for (u32 i = group; i < 2 / UNIT_GROUPS + group; i++) {
                    mma<i8>(first, codes[i][0], i ? quads[0].z : quads[0].x, i ? quads[0].w : quads[0].y);
                    mma<i8>(CodedQuarter::IN_NIBBLES ? second : first, codes[i][1], i ? quads[1].z : quads[1].x, i ? quads[1].w : quads[1].y);
                }
                GroupTerms of_token = inputs.terms[input_span].groups[token + t % TOGETHER][UNIT_GROUPS * t / TOGETHER + group];
                UNROLL for (u32 half = 0; half < 2; half++) {
                    int product = 256 * first[2 * half] + first[2 * half + 1];
                    if (CodedQuarter::IN_NIBBLES) product = 16 * product + 256 * second[2 * half] + second[2 * half + 1];
                    sums[pass][half] = sums[pass][half] + terms[half][group].scale * (product * of_token.step) + terms[half][group].bias * of_token.sum;
                }
            }
        }
    }

    // Leaves the warp with sums of zero.
    __device__ void move_to(TileSums& tile, u32 tokens) {
        u32 half = threadIdx.x / 2 % 2;
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            u32 token = pass * TOGETHER;
            if (token >= LEAST_TOKENS && token >= tokens) break;
            float sum = (half ? sums[pass][1] : sums[pass][0]) + from_lane_xor(half ? sums[pass][0] : sums[pass][1], 2);
            if (!IN_PAIRS) sum += from_lane_xor(sum, 1);
            if (IN_PAIRS || threadIdx.x % 2 == 0) tile.of[threadIdx.x / WARP][token + threadIdx.x % TOGETHER][8 * half + lane_row()] = sum;
            sums[pass][0] = sums[pass][1] = 0.0f;
        }
    }
};
#else
struct WarpSums {
    typedef Accumulator<TERNARY>::Type Totals[4];
    Totals sums = {};

    static __device__ void add_part(Totals& totals, const SpanWeights<Quarter>& weights, u32 part, uint4 tokens) {
        uint4 upper = weights.rows[0].part(part), lower = weights.rows[1].part(part);
        mma<NARROW>(totals, {upper.x, lower.x, upper.y, lower.y}, tokens.x, tokens.y);
        mma<NARROW>(totals, {upper.z, lower.z, upper.w, lower.w}, tokens.z, tokens.w);
    }

    __device__ void add(Shared piece, u32 span, const Inputs& inputs, u32 input_span, u32) {
        u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const SpanWeights<Quarter> weights(piece, span);
        // Spare columns repeat the first ones, and are never used.
        const uint4* column = (const uint4*)(inputs.columns[g % COLUMNS] + input_span * SPAN_INPUT_BYTES);
        if constexpr (TERNARY) {
            UNROLL for (u32 part = 0; part < 2; part++) add_part(sums, weights, part, column[2 * t + part]);
        } else {
            Totals of_span = {};
            UNROLL for (u32 part = 0; part < 4; part++) add_part(of_span, weights, part, column[4 * part + t]);
            float2 steps = *(const float2*)&inputs.terms[input_span].steps[2 * t % greatest_of(COLUMNS, 2)];
            UNROLL for (u32 i = 0; i < 4; i++) sums[i] += of_span[i] * (i % 2 ? steps.y : steps.x);
        }
    }

    // Leaves the warp with sums of zero.
    __device__ void move_to(TileSums& tile, u32) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (u32 column = threadIdx.x % 4 * 2 + i % 2; column < COLUMNS) tile.of[threadIdx.x / WARP][column][i / 2 * 8 + lane_row()] = sums[i];
            sums[i] = 0;
        }
    }
};
#endif

// The warp's spans of one tile in one panel.
DEVICE void multiply_tile(WarpSums& sums, Stages& ring, const Inputs& inputs, u32 warp, u32 panel, u32 tokens) {
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++, ring.advance()) {
        const Piece piece(panel, step, warp / TEAM);
        // The warps go on taking turns from one piece to the next, which evens out the work of their four schedulers.
        u32 span = PIECE_SPANS % TEAM == 0 ? warp % TEAM : (warp + (step + warp / TEAM) * (TEAM - PIECE_SPANS % TEAM)) % TEAM;
        ring.wait_until_filled();
        _Pragma("unroll 2") for (u32 turn = 0; turn < div_ceil(PIECE_SPANS, TEAM); turn++, span += TEAM) {
            if ((turn + 1) * TEAM <= piece.spans || span < piece.spans) sums.add(ring.stage() + warp / TEAM * PIECE_BYTES, span, inputs, piece.first_input_span + span, tokens);
        }
        ring.emptied().arrive();
    }
}

DEVICE void multiply_link(const Link& link, u32 index, Chain& chain) {
    Inputs& inputs = shared_at<Inputs>(INPUTS_AT);
    const u32 warp = warp_index(), token = warp / READERS;
    prefetch_vectors(link);
    if (ROUTING == Grouped) chain.enter(index);
    Share share(link, index);
    const SpanTransform transform;
    const InnerColumn column(link, share.block);
    if (ROUTING != Grouped && (ADAPTED || !ROTATED)) chain.enter(index);
    const float inner_factor = column.factor();
    TokenNote note = {};
    share.for_each_run([&](u32 token_tile, u32 panel, u32 first, u32 end) {
        const TokenTile these = tokens_of(link, token_tile);
        if constexpr (TERNARY) note = quantize_token(inputs, link, token, these.input(token));
        else if constexpr (ROTATED) narrow_rotated_token(inputs, link, transform, note, [&] { chain.enter(index); });
        else if (TOKENS == 1 || token < these.count) narrow_token(inputs, link, column, token, these.input(token), panel, note);
        sync_multipliers();
        if (ADAPTED && warp == 0 && share.block < RANKS) post_inner_column(inputs, link, inner_factor, chain.posted(index) + share.block);
        WarpSums sums;
        _Pragma("unroll 1") for (u32 row_tile = first; row_tile < end; row_tile++, chain.sums.advance()) {
            multiply_tile(sums, chain.stages, inputs, warp, panel, these.count);
            chain.sums.wait_until_emptied();
            TileSums& of_tile = chain.sums_at_hand<TileSums>();
            sums.move_to(of_tile, these.count);
            if ((NORM || TERNARY) && threadIdx.x % WARP == 0) of_tile.parts[warp] = note.part;
            if (TERNARY && threadIdx.x % WARP == 0) of_tile.steps[warp] = note.step;
            chain.sums.filled().arrive();
        }
        sync_multipliers();  // The inputs have been read.
    }, ADAPTED && share.block < RANKS);
}
