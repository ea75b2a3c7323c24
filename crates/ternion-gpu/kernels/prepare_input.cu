// Normalizes a product's input and narrows it, once for all the blocks that will read it. A block takes a row.
// Defines: INPUT, NARROW, which is i8, f16 or bf16, and INPUTS, the rows that a token has.

constexpr u32 THREADS = 256;

KERNEL(THREADS) prepare_input(const INPUT* x, const float* norm, char* narrow, Prepared* prepared, u32 tokens, float eps) {
    wait_for_inputs();
    FOR_EACH_ROW(token, (u64)tokens * INPUTS) {
        const INPUT* row = x + token * COLS;
        RowStatistics statistics = {};
        _Pragma("unroll 4") for (u32 first = 4 * threadIdx.x; first < COLS; first += 4 * THREADS) {
            statistics.weigh(load_pack<4, COLS>(row, first), load_norm(norm, first));
        }
        statistics = {block_reduce(statistics.squares, 0.0f, Sum()), block_reduce(statistics.largest, 0.0f, Max())};
        float inverse_root = statistics.inverse_root(eps), scale, step;
        if constexpr (same_type<NARROW, i8>) {
            scale = int8_scale(statistics.largest * inverse_root) * inverse_root;
            step = inverse_root / scale;
        } else {
            // A power of two brings the row within the range of f16 without rounding anything.
            int exponent = ilogbf(fminf(fmaxf(statistics.largest, 1e-20f), 1e38f)) - 14;
            scale = ldexpf(1.0f, -exponent);
            step = ldexpf(inverse_root, exponent);
        }

        int code_sum = 0;
        _Pragma("unroll 4") for (u32 first = 4 * threadIdx.x; first < PADDED_COLS; first += 4 * THREADS) {
            Quad weighted = RowStatistics{}.weigh(load_pack<4, COLS>(row, first), load_norm(norm, first));
            char* to = narrow + (token * PADDED_COLS + first) * sizeof(NARROW);
            if constexpr (same_type<NARROW, i8>) {
                u32 codes = quantize_quad(weighted, scale);
                code_sum = dot4(0x01010101, codes, code_sum);
                *(u32*)to = codes;
            } else {
                Pack<NARROW, 4> halves;
                UNROLL for (u32 i = 0; i < 4; i++) halves.at[i] = round_to<NARROW>(weighted.at[i] * scale);
                *(Pack<NARROW, 4>*)to = halves;
            }
        }
        if constexpr (same_type<NARROW, i8>) code_sum = block_reduce(code_sum, 0, Sum());
        if (threadIdx.x == 0) prepared[token] = {step, code_sum};
    }
}
