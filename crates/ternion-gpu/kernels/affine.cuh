// Affine weights, `scale * code + bias`. Defines: CODE_BITS, GROUP_COLS, SCALE, and CODE_BYTES, those of a row's codes.
//
// A row is its codes, and then a `Scaling` for each group. A unit is 32 columns, and so lies within one group. Its
// codes are split into a low plane of 2, 4 or 8 bits and a high plane with the rest. In a plane of P bits, column
// 4q + b is in byte b of word q * P / 8, at shift q * P % 8, so one shift and mask gives four columns as bytes.
// Every four units have their low planes together, and then their high ones.

constexpr u32 UNIT_COLS = 32;
constexpr u32 LOW_BITS = CODE_BITS == 8 ? 8 : CODE_BITS >= 4 ? 4 : 2, HIGH_BITS = CODE_BITS - LOW_BITS;
constexpr u32 LARGEST_CODE = (1 << CODE_BITS) - 1;
// Weights are multiplied by this as they are rounded to f16, so that small scales do not become denormal.
constexpr float F16_GAIN = 64.0f;

struct alignas(2 * sizeof(SCALE)) Scaling { SCALE scale, bias; };

// The scale (0) or the bias (1) of a `Scaling` that was loaded as words.
template <class T> DEVICE float float_in(const u32* words, u32 i) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
    else return to_float(T{(u16)(words[i / 2] >> i % 2 * 16)});
}

DEVICE const Scaling* scalings_of(const char* row) { return (const Scaling*)(row + CODE_BYTES); }
DEVICE const u32* low_plane(const void* codes, u32 unit) { return (const u32*)codes + unit / 4 * 4 * CODE_BITS + unit % 4 * LOW_BITS; }
DEVICE const u32* high_plane(const void* codes, u32 unit) { return low_plane(codes, unit & ~3u) + 4 * LOW_BITS + unit % 4 * HIGH_BITS; }

template <u32 BITS> DEVICE uint2 octet_of_plane(const u32* plane, u32 octet) {
    if constexpr (BITS == 8) return {plane[2 * octet], plane[2 * octet + 1]};
    constexpr u32 MASK = ((1u << BITS) - 1) * 0x01010101u;
    u32 word = plane[octet * BITS / 4] >> octet * BITS % 4 * 2;
    return {word & MASK, word >> BITS & MASK};
}

// The codes of a unit's columns from `8 * octet` on, as eight bytes.
DEVICE uint2 octet_of(const u32* low, const u32* high, u32 octet) {
    uint2 codes = octet_of_plane<LOW_BITS>(low, octet);
    if constexpr (HIGH_BITS > 0) {
        uint2 upper = octet_of_plane<HIGH_BITS>(high, octet);
        codes = {codes.x | upper.x << LOW_BITS, codes.y | upper.y << LOW_BITS};
    }
    return codes;
}

// Eight weights of a row, from a multiple of eight columns on.
struct AffineOctet {
    uint2 codes;
    Scaling scaling;

    __device__ void load(const char* row, u32 col) {
        codes = octet_of(low_plane(row, col / UNIT_COLS), high_plane(row, col / UNIT_COLS), col / 8 % 4);
        scaling = scalings_of(row)[col / GROUP_COLS];
    }

    __device__ float operator[](u32 i) const {
        return to_float(scaling.scale) * ((i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 255) + to_float(scaling.bias);
    }
};
