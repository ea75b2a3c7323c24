// How a warp turns a stage's weights into operands. Of packed weights, lane 4g + t takes quarter t of a row's span in
// one wide load. A sum does not care about the order of its columns, and `prepare_input` gives the tokens the same.

// One part of one fragment, as the A of its two instructions. Of f32, they are the high and the low halves of the same
// columns, and so are the tokens' two.
struct Operands { uint4 first, second; };

// Where in a stage this lane's quarter of its first row lies.
struct Place {
    u32 slot = slot_of_octet(row_warp(), 0) + lane_row(), t = threadIdx.x % 4;

    // Of the quarter of a plane that starts at `plane` in the span, and has `words` for each lane.
    __device__ u32 codes(u32 octet, u32 span, u32 plane, u32 words) const {
        u32 first = weight_at(slot, (plane + 4 * words * t) % SPAN_BYTES);
        return (SLOT_BYTES == 128 ? first ^ span * SPAN_BYTES : first + span * SPAN_BYTES) + slot_of_octet(0, octet) * SLOT_BYTES;
    }

    // Of the span's first scaling.
    __device__ u32 scalings(u32 octet, u32 step, u32 span) const {
        return SCALINGS_AT + (slot + slot_of_octet(0, octet)) * SLOT_SCALING_BYTES + step * STEP_SCALING_BYTES % 16 + span * SPAN_SCALING_BYTES;
    }

    __device__ float block_scale(Shared stage, u32 octet, u32 step) const {
        u32 bits;
        load_shared<1>(&bits, stage + scalings(octet, step, 0));
        return __uint_as_float(bits);
    }
};

// This lane's quarter of one row's span.
#if AFFINE
// Codes count from their middle. From zero, the scale's term and the bias would cancel, and their roundings would not.
constexpr u32 MIDDLE = TABLED ? LEVELS[2] & 255 : 1 << (CODE_BITS - 1);

struct Quarter {
    u32 words[CODE_BITS];
    // Each twice over, as f16.
    u32 scales[UNIT_GROUPS], biases[UNIT_GROUPS];

    __device__ void load(Shared stage, const Place& place, u32 octet, u32 step, u32 span) {
        constexpr u32 FIRST = least_of(LOW_BITS, 4);
        Scaling scaling;
        load_shared<SCALING_WORDS>(scaling.words, stage + place.scalings(octet, step, span) + place.t * UNIT_COLS / SCALING_COLS * sizeof(Scaling));
        load_shared<FIRST>(words, stage + place.codes(octet, span, 0, LOW_BITS));
        u32 rest = HIGH_BITS > 0 ? place.codes(octet, span, 16 * LOW_BITS, HIGH_BITS) : place.codes(octet, span, 16, LOW_BITS);
        load_shared<CODE_BITS - FIRST>(words + FIRST, stage + rest);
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
#elif FP8
struct Quarter {
    u32 words[8];
    // Twice over, as f16.
    u32 scale;

    __device__ void load(Shared stage, const Place& place, u32 octet, u32 step, u32 span) {
        UNROLL for (u32 half = 0; half < 2; half++) load_shared<4>(words + 4 * half, stage + place.codes(octet, span, 16 * half, 8));
        float wide = BLOCKED ? place.block_scale(stage, octet, step) * (WIDENED_GAIN / E4M3_GAIN) : 1.0f;
        scale = pack_f16(wide, wide);
    }

    __device__ u32 pair(u32 codes) const {
        u32 weights = widen_e4m3(codes);
        if (BLOCKED) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(weights) : "r"(scale));
        return weights;
    }

    __device__ uint4 part(u32 index) const {
        u32 low = words[2 * index], high = words[2 * index + 1];
        return {pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
    }
};
#else
struct Floats {
    u32 words[8];

    __device__ void load(Shared stage, const Place& place, u32 octet, u32, u32 span) {
        UNROLL for (u32 half = 0; half < 2; half++) load_shared<4>(words + 4 * half, stage + place.codes(octet, span, 16 * half, 8));
    }

    __device__ uint4 part(u32 index) const {
        auto pair = [&](u32 at) { return f16_halves(__uint_as_float(words[4 * index + at]) * GAIN, __uint_as_float(words[4 * index + at + 1]) * GAIN); };
        uint2 first = pair(0), second = pair(2);
        return {first.x, second.x, first.y, second.y};
    }
};

struct Trits {
    u32 words[2];

    __device__ void load(Shared stage, const Place& place, u32 octet, u32, u32 span) { load_shared<2>(words, stage + place.codes(octet, span, 0, 2)); }

    __device__ uint4 part(u32 index) const {
        u32 word = words[index];
        return {word & 0x03030303, word >> 2 & 0x03030303, word >> 4 & 0x03030303, word >> 6 & 0x03030303};
    }
};

template <bool IS_TERNARY> struct QuarterOf : Floats {};
template <> struct QuarterOf<true> : Trits {};
typedef QuarterOf<TERNARY> Quarter;
#endif

// The warp's weights for one span.
template <bool IS_DIRECT> struct SpanWeights {
    Quarter rows[OCTETS];

    __device__ void load(Shared stage, const Place& place, u32 step, u32 span) {
        UNROLL for (u32 octet = 0; octet < OCTETS; octet++) rows[octet].load(stage, place, octet, step, span);
    }

    __device__ Operands part(u32 fragment, u32 index) const {
        uint4 upper = rows[fragment].part(index), lower = rows[ROW_FRAGMENTS + fragment].part(index);
        return {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
    }
};

template <> struct SpanWeights<true> {
    const u32 first = kept(weight_at(slot_of_octet(row_warp(), threadIdx.x / 8 % 2 * ROW_FRAGMENTS) + threadIdx.x % 8, threadIdx.x % WARP / 16 * 16));
    Shared stage;

    __device__ void load(Shared next, const Place&, u32, u32) { stage = next; }

    __device__ Operands part(u32 fragment, u32 index) const {
        auto at = [&](u32 half) { return stage + (first ^ (2 * index + half) * 32) + slot_of_octet(0, fragment) * SLOT_BYTES; };
        return {load_matrices<false>(at(0)), load_matrices<false>(at(1))};
    }
};

// Adds one fragment's sums over a step, times the scales of its two rows.
template <u32 FRAGMENTS> DEVICE void add_scaled(Total (*sums)[4], const Total (*of_step)[4], float upper, float lower) {
    UNROLL for (u32 at = 0; at < 4 * FRAGMENTS; at++) sums[at / 4][at % 4] += of_step[at / 4][at % 4] * (at % 4 < 2 ? upper : lower);
}
