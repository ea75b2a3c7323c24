// Looks up tokens in an embedding table. Defines: WEIGHT, AFFINE, FP8, FROM_SAMPLED.

template <class T> DEVICE float element(const T* row, u32 col) {
    if constexpr (same_type<T, ternary>) {
        return (float)(row[col / 16].codes >> (col % 4 * 8 + col % 16 / 4 * 2) & 3) - 1.0f;
    } else {
        return to_float(row[col]);
    }
}

#if AFFINE || FP8
DEVICE float element(const WEIGHT* row, u32 col) {
    CodedOctet weights;
    weights.load((const char*)row, col & ~7u);
#if FP8 && !BLOCKED
    return weights[col % 8] * *scales_of((const char*)row);
#else
    return weights[col % 8];
#endif
}
#endif

KERNEL(256) embed(const char* table, const u32* tokens, const u32* sampled, float* out, u32 rows, u32 width,
                  u32 vocabulary, u32 row_bytes, float scale) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        u32 token = tokens[at / width];
        if (token & FROM_SAMPLED) token = sampled[token - FROM_SAMPLED];
        const WEIGHT* row = (const WEIGHT*)(table + (u64)token * row_bytes);
        out[at] = token < vocabulary ? element(row, at % width) * scale : 0.0f;
    }
}
