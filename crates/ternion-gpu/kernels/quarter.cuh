// Packed weights on their way from shared memory to tensor cores. Lane 4g + t takes quarter t of a span of a row in one
// wide load. A sum does not care about the order of its columns, so the tokens are given the same.
//
// `codes(plane, words)` is the place of this lane's quarter of a plane that starts at `plane` in the span, and has `words`
// for each lane. `scalings` is that of the span's first scaling.

#if AFFINE
// The codes are as they are stored.
struct CodedQuarter {
    u32 words[CODE_BITS];
    Scaling scaling;

    template <class Codes> __device__ void load(Codes codes, Shared scalings) {
        constexpr u32 FIRST = least_of(LOW_BITS, 4);
        load_shared<SCALING_WORDS>(scaling.words, scalings + threadIdx.x % 4 * UNIT_COLS / SCALING_COLS * sizeof(Scaling));
        load_shared<FIRST>(words, codes(0, LOW_BITS));
        load_shared<CODE_BITS - FIRST>(words + FIRST, HIGH_BITS > 0 ? codes(16 * LOW_BITS, HIGH_BITS) : codes(16, LOW_BITS));
    }

    __device__ Terms terms(u32 group) const { return scaling.terms(threadIdx.x % 4, group); }

    // Whether the second quad of each octet is left in the upper halves of its bytes.
    static constexpr bool IN_NIBBLES = CODE_BITS == 4 && !TABLED;

    // As bytes.
    __device__ uint2 octet(u32 index) const {
        if constexpr (IN_NIBBLES) return {words[index] & 0x0f0f0f0f, words[index] & 0xf0f0f0f0};
        else return octet_of(words, words + LOW_BITS, scaling.extras(threadIdx.x), index);
    }
};

// Codes count from their MIDDLE. From zero, the scale's term and the bias would cancel, and their roundings would not.
struct Quarter {
    CodedQuarter coded;
    // Each twice over, as f16.
    u32 scales[UNIT_GROUPS], biases[UNIT_GROUPS];

    template <class Codes> __device__ void load(Codes codes, Shared scalings) {
        coded.load(codes, scalings);
        UNROLL for (u32 group = 0; group < UNIT_GROUPS; group++) {
            Terms terms = coded.terms(group);
            float scale = terms.scale * WIDENED_GAIN, bias = terms.bias * WIDENED_GAIN + MIDDLE * scale;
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
        if constexpr (CodedQuarter::IN_NIBBLES) {
            u32 even = coded.words[index], odd = even >> 8;
            return {pair(group, even, 0x000f000f, AT_1024), pair(group, odd, 0x000f000f, AT_1024),
                    pair(group, even, 0x00f000f0, AT_64), pair(group, odd, 0x00f000f0, AT_64)};
        }
        uint2 codes = coded.octet(index);
        return {pair(group, codes.x, 0x00ff00ff, AT_1024), pair(group, codes.x >> 8, 0x00ff00ff, AT_1024),
                pair(group, codes.y, 0x00ff00ff, AT_1024), pair(group, codes.y >> 8, 0x00ff00ff, AT_1024)};
    }
};
#elif FP8
struct Quarter {
    u32 words[8];
    // Twice over, as f16.
    u32 scale;

    template <class Codes> __device__ void load(Codes codes, Shared scalings) {
        UNROLL for (u32 half = 0; half < 2; half++) load_shared<4>(words + 4 * half, codes(16 * half, 8));
        if constexpr (BLOCKED) {
            load_shared<1>(&scale, scalings);
            float wide = __uint_as_float(scale) * (WIDENED_GAIN / E4M3_GAIN);
            scale = pack_f16(wide, wide);
        }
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
// Sixteen-bit weights need no unpacking, so the lanes take turns at the octets, and the tokens keep their order.
template <class T> struct QuarterOf {
    u32 words[16];

    template <class Codes> __device__ void load(Codes codes, Shared) {
        UNROLL for (u32 index = 0; index < 4; index++) load_shared<4>(words + 4 * index, codes(64 * index, 4));
    }

    __device__ uint4 part(u32 index) const { return {words[4 * index], words[4 * index + 1], words[4 * index + 2], words[4 * index + 3]}; }
};

template <> struct QuarterOf<float> {
    u32 words[8];

    template <class Codes> __device__ void load(Codes codes, Shared) {
        UNROLL for (u32 half = 0; half < 2; half++) load_shared<4>(words + 4 * half, codes(16 * half, 8));
    }

    __device__ uint4 part(u32 index) const {
        auto weight = [&](u32 at) { return __uint_as_float(words[4 * index + at]) * F16_GAIN; };
        uint2 first = f16_halves(weight(0), weight(1)), second = f16_halves(weight(2), weight(3));
        return {first.x, second.x, first.y, second.y};
    }
};

template <> struct QuarterOf<ternary> {
    u32 words[2];

    template <class Codes> __device__ void load(Codes codes, Shared) { load_shared<2>(words, codes(0, 2)); }

    __device__ uint4 part(u32 index) const {
        u32 word = words[index];
        return {word & 0x03030303, word >> 2 & 0x03030303, word >> 4 & 0x03030303, word >> 6 & 0x03030303};
    }
};

typedef QuarterOf<WEIGHT> Quarter;
#endif
