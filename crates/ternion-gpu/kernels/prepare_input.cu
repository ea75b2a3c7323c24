// Normalizes a product's input and narrows it, once for all the blocks that will read it. A block takes a row.
// Defines: THREADS, INPUT, NARROW, which is i8, f16 or bf16, and INPUTS, the rows that a token has. PARTS is
// as in `gemm_stage.cuh` if the columns are to be in its order, and zero if they are to keep their own.

constexpr u32 QUADS = div_ceil(PADDED_COLS / 4, THREADS);
// Whether a thread's share of a row fits in registers. If not, it is read twice.
constexpr bool HELD = QUADS <= 8;

DEVICE u32 narrow_bits(float x) { return same_type<NARROW, bf16> ? round_to_bf16(x).bits : round_to_f16(x).bits; }

KERNEL(THREADS) prepare_input(const INPUT* x, const float* norm, char* narrow, Prepared* prepared, u32 tokens, float eps) {
    // The norm's weights come from memory, and the row only from the cache.
    if constexpr (NORM) for (u32 col = 32 * threadIdx.x; col < COLS; col += 32 * THREADS) prefetch(norm + col);
    wait_for_inputs();
    FOR_EACH_ROW(token, (u64)tokens * INPUTS) {
        const INPUT* row = x + token * COLS;
        RowStatistics statistics = {};
        Quad held[HELD ? QUADS : 1];
        _Pragma("unroll 8") for (u32 quad = 0; quad < QUADS; quad++) {
            u32 first = 4 * (quad * THREADS + threadIdx.x);
            held[HELD ? quad : 0] = statistics.weigh(load_pack<4, COLS>(row, first), load_norm(norm, first));
        }
        statistics = statistics.of_block();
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
        _Pragma("unroll 8") for (u32 quad = 0; quad < QUADS; quad++) {
            u32 first = 4 * (quad * THREADS + threadIdx.x);
            if (first >= PADDED_COLS) continue;
            Quad weighted = HELD ? held[HELD ? quad : 0] : RowStatistics{}.weigh(load_pack<4, COLS>(row, first), load_norm(norm, first));
            auto word = [&](u32 index) -> u32& {
                // The four lanes' quarters of a step take turns, word by word.
                if constexpr (constexpr u32 QUARTER = 4 * (PARTS > 0 ? PARTS : 1); PARTS > 0) {
                    index = index / (4 * QUARTER) * (4 * QUARTER) + index % QUARTER * 4 + index / QUARTER % 4;
                }
                return ((u32*)(narrow + token * PADDED_COLS * sizeof(NARROW)))[index];
            };
            if constexpr (same_type<NARROW, i8>) {
                u32 codes = quantize_quad(weighted, scale);
                code_sum = dot4(0x01010101, codes, code_sum);
                word(first / 4) = codes;
            } else {
                auto pair = [&](u32 low, u32 high) { return narrow_bits(weighted.at[low] * scale) | narrow_bits(weighted.at[high] * scale) << 16; };
                // Only affine weights have four parts.
                word(first / 2) = PARTS == 4 ? pair(0, 2) : pair(0, 1);
                word(first / 2 + 1) = PARTS == 4 ? pair(1, 3) : pair(2, 3);
            }
        }
        if constexpr (same_type<NARROW, i8>) code_sum = block_reduce(code_sum, 0, Sum());
        if (threadIdx.x == 0) prepared[token] = {step, code_sum};
    }
}
