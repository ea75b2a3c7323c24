// Affine weights, `scale * code + bias`. Defines: CODE_BITS, SCALE, SCALING_COLS, SCALING_WORDS, FACTORS, UNIT_GROUPS, CODE_BYTES,
// those of a row's codes, and TABLE, the four words of what the codes count for, or zeros. With LATTICE, `lattice.cuh` comes first.
//
// A row is its codes, and then a `Scaling` for every SCALING_COLS columns. A unit is 32 columns, and so has one.
// `packing.rs` gives the order of its codes.

constexpr u32 UNIT_COLS = 32;
constexpr u32 LOW_BITS = CODE_BITS == 8 ? 8 : CODE_BITS >= 4 ? 4 : CODE_BITS >= 2 ? 2 : 1, HIGH_BITS = CODE_BITS - LOW_BITS;
constexpr u32 LEVELS[4] = {TABLE};
constexpr bool TABLED = LEVELS[0] != 0;
constexpr u32 LARGEST_CODE = TABLED || LATTICE ? 255 : (1 << CODE_BITS) - 1;
// A code that stands for about zero. In a symmetric format other than trits, it is exactly that. A table's ninth entry
// is that even number, or one more.
constexpr u32 MIDDLE = LATTICE ? 128 : TABLED ? LEVELS[2] & 254 : 1 << (CODE_BITS - 1);
// What the weights have been multiplied by, once they are f16.
constexpr float WIDENED_GAIN = F16_GAIN;

// What a scaling holds beyond a plain scale and bias. `with_affine` pairs these with the forms of `affine.rs`.
enum Factors { NoFactors, Bytes, Signed, Nibbles, Floats, ZeroPoint, AboutOne, SignedByUnit, TwoScales };

struct Terms { float scale, bias; };

// A record, or a scale and a bias. In a nested format those are the block's, and words follow with the factors of two units each.
struct alignas(SCALING_WORDS == 3 ? 4 : 4 * SCALING_WORDS) Scaling {
    u32 words[SCALING_WORDS];

    // See `lattice.rs`. Other formats have none.
    __device__ u32 extras(u32 unit) const {
        u32 bits = words[0] >> (16 + unit % 4 * 4) & 15;
        UNROLL for (u32 i = 1; i < SCALING_WORDS; i++) bits |= (words[i] >> unit % 4 * 8 & 255) << (8 * i - 4);
        return LATTICE ? bits : 0;
    }

    // Those of one of a unit's groups.
    __device__ Terms terms(u32 unit, u32 group) const {
        auto symmetric = [](float scale) { return Terms{scale, scale * -(float)MIDDLE}; };
        if constexpr (FACTORS == TwoScales) return symmetric(unit % 2 ? float_in<SCALE>(words, 1) : float_in<SCALE>(words, 0));
        float scale = float_in<SCALE>(words, 0);
        if constexpr (FACTORS == AboutOne) return {scale, -scale};
        if constexpr (FACTORS == SignedByUnit) return symmetric(scale * (i8)(words[SCALING_WORDS - 1] >> unit % 4 * 8));
        float bias = float_in<SCALE>(words, 1);
        if constexpr (FACTORS == ZeroPoint) return {scale, scale * bias};
        u32 first = words[SCALING_WORDS / 2], last = words[SCALING_WORDS - 1];
        u32 factors = (unit % 4 < 2 ? first : last) >> (unit % 2 * 16 + group * 8);
#if LATTICE
        return symmetric(scale * lattice_factor(extras(unit), group));
#endif
        // In the places of an f16's bits, an E4M3 number is 256 times too small.
        if constexpr (FACTORS == Floats) return symmetric(scale * (256.0f * to_float(f16{(u16)((factors & 255) << 7)})));
        if constexpr (FACTORS == Bytes) return {scale * (factors & 255), bias * (factors >> 8 & 255)};
        if constexpr (FACTORS == Signed) return {scale * (i8)factors, bias * (i8)factors};
        if constexpr (FACTORS == Nibbles) return {scale * (factors & 15), bias * (factors >> 4 & 15)};
        return {scale, bias};
    }
};

DEVICE const Scaling* scalings_of(const char* row) { return (const Scaling*)(row + CODE_BYTES); }
DEVICE const u32* low_plane(const void* codes, u32 unit) { return (const u32*)codes + unit / 4 * 4 * CODE_BITS + unit % 4 * LOW_BITS; }
DEVICE const u32* high_plane(const void* codes, u32 unit) { return low_plane(codes, unit & ~3u) + 4 * LOW_BITS + unit % 4 * HIGH_BITS; }

template <u32 BITS> DEVICE uint2 octet_of_plane(const u32* plane, u32 octet) {
    if constexpr (BITS == 8) return {plane[2 * octet], plane[2 * octet + 1]};
    constexpr u32 MASK = ((1u << BITS) - 1) * 0x01010101u;
    u32 word = plane[octet * BITS / 4] >> octet * BITS % 4 * 2;
    return {word & MASK, word >> BITS & MASK};
}

// The table's entries for four codes.
DEVICE u32 look_up(u32 codes) {
    constexpr u32 A = LEVELS[0], B = LEVELS[1], C = LEVELS[2], D = LEVELS[3];
    u32 within = codes & 0x07070707, upper = (codes >> 3 & 0x01010101) * 255;
    return (pick_bytes(A, B, within) & ~upper) | (pick_bytes(C, D, within) & upper);
}

// What the codes of a unit's columns from `8 * octet` on count for, as eight bytes.
DEVICE uint2 octet_of(const u32* low, const u32* high, u32 extras, u32 octet) {
#if LATTICE
    return lattice_octet(low, high, extras, octet);
#endif
    uint2 codes = octet_of_plane<LOW_BITS>(low, octet);
    if constexpr (HIGH_BITS > 0) {
        uint2 upper = octet_of_plane<HIGH_BITS>(high, octet);
        codes = {codes.x | upper.x << LOW_BITS, codes.y | upper.y << LOW_BITS};
    }
    return TABLED ? uint2{look_up(codes.x), look_up(codes.y)} : codes;
}

// Eight weights of a row, from a multiple of eight columns on.
struct CodedOctet {
    uint2 codes;
    Scaling scaling;
    u32 first_col;

    __device__ void load(const char* row, u32 col) {
        u32 unit = col / UNIT_COLS;
        scaling = scalings_of(row)[col / SCALING_COLS];
        codes = octet_of(low_plane(row, unit), high_plane(row, unit), scaling.extras(unit), col / 8 % 4);
        first_col = col;
    }

    __device__ float operator[](u32 i) const {
        Terms terms = scaling.terms(first_col / UNIT_COLS, first_col / 16 % UNIT_GROUPS);
        return terms.scale * ((i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 255) + terms.bias;
    }
};

// An input may meet the codes as a 16-bit integer of up to this size, in two bytes.
constexpr float FULL_SCALE = 127 * 256;

// The high and the low bytes, both signed, of four inputs times `scale`.
DEVICE uint2 fixed_quad(const float* x, float scale) {
    // Adding 1.5 * 2^23 leaves the integer in the low bits, and 128 more centres the low byte.
    auto fixed = [&](u32 i) { return __float_as_uint(x[i] * scale + (0x1.8p23f + 128.0f)); };
    u32 even = (fixed(0) & 0xffff) | fixed(2) << 16, odd = (fixed(1) & 0xffff) | fixed(3) << 16;
    return {(even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00), ((even & 0x00ff00ff) | (odd << 8 & 0xff00ff00)) ^ 0x80808080};
}
