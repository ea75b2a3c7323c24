// The points of GGUF's IQ types. `lattice.rs` has the layout, and says what the definitions mean: CODE_BITS, a unit's words;
// INDEX_BITS, those beyond an index's byte; SECOND_FACTOR_PLACE; SIGNS_PLACE; and LATTICE_STEP. POINTS is from `lattice_words`.

struct alignas(8) Points { u32 words[(CODE_BITS == 3 ? 256 : 512) << INDEX_BITS]; };
// They stay in the first-level cache, which the weights pass by.
static __device__ const Points points = {{POINTS}};

DEVICE float lattice_factor(u32 extras, u32 group) {
    return (2 * (extras >> group * SECOND_FACTOR_PLACE & 15) + 1) * (float)LATTICE_STEP;
}

// Takes each byte whose sign is set from 256, which mirrors it in 128.
DEVICE u32 with_signs(u32 bytes, u32 signs) {
    signs &= 0x01010101;
    return (bytes ^ signs * 255) + signs;
}

// The values of a unit's columns from `8 * octet` on, each plus 128. `low` and `high` are its words, as if they were planes.
DEVICE uint2 lattice_octet(const u32* low, const u32* high, u32 extras, u32 octet) {
    auto index = [&](u32 point) {
        return (low[point / 4] >> point % 4 * 8 & 255) | (extras >> (4 + point * INDEX_BITS) & ((1 << INDEX_BITS) - 1)) << 8;
    };
    uint2 bytes;
    if constexpr (CODE_BITS == 3) bytes = {points.words[index(2 * octet)], points.words[index(2 * octet + 1)]};
    else bytes = ((const uint2*)points.words)[index(octet)];
    if constexpr (CODE_BITS == 1) {
        u32 shift = (extras >> (SIGNS_PLACE + octet) & 1) * 0x02020202;
        return {bytes.x - shift, bytes.y - shift};
    }
    u32 signs = (CODE_BITS == 3 ? high[0] : low[CODE_BITS / 2]) >> 2 * octet;
    return {with_signs(bytes.x, signs), with_signs(bytes.y, signs >> 1)};
}
