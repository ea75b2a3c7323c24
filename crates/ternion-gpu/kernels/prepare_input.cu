// Normalizes a product's input and narrows it, once for all the blocks that will read it. A block takes a row.
// Defines: THREADS; INPUT; NARROW, which is i8, e4m3, f16, bf16 or halves; INPUTS, the rows that a token has; ORDER; and COPIES,
// the places that a row goes to, or zero if it keeps its own.

// Of the columns within each 128.
enum Order {
    Natural,
    // The four quarters take turns, word by word, as the lanes of `gemm_weights.cuh` hold them.
    Quartered,
    // Likewise, with each quad in the order 0, 2, 1, 3.
    QuarteredAndSwapped,
};

// An f32 as two f16. Each 16 columns of a span are quartered, with their high halves before their low ones.
struct halves { f16 high, low; };

// A thread's share of a span of columns is the same quad of each quarter, so that it reads and writes whole sectors.
constexpr u32 SHARES = PADDED_COLS / 16, TURNS = div_ceil(SHARES, THREADS), QUAD_WORDS = sizeof(NARROW);
// Whether a thread's part of a row fits in registers. If not, it is read twice.
constexpr bool HELD = TURNS <= 2;
constexpr float E4M3_MAX = 448.0f;

template <class T> DEVICE Pack<u32, sizeof(T)> narrowed(Quad x, float scale) {
    if constexpr (same_type<T, i8>) {
        return {quantize_quad(x, scale)};
    } else if constexpr (same_type<T, e4m3>) {
#if __CUDA_ARCH__ >= 890
        u32 codes;
        asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
            : "=r"(codes) : "f"(x.at[0] * scale), "f"(x.at[1] * scale), "f"(x.at[2] * scale), "f"(x.at[3] * scale));
        return {codes};
#endif
    } else if constexpr (same_type<T, halves>) {
#ifdef __CUDA_ARCH__
        uint2 first = f16_halves(x.at[0] * scale, x.at[1] * scale), second = f16_halves(x.at[2] * scale, x.at[3] * scale);
        return {first.x, second.x, first.y, second.y};
#endif
    } else {
        auto pair = [&](u32 low, u32 high) { return round_to<T>(x.at[low] * scale).bits | (u32)round_to<T>(x.at[high] * scale).bits << 16; };
        if (ORDER == QuarteredAndSwapped) return {pair(0, 2), pair(1, 3)};
        return {pair(0, 1), pair(2, 3)};
    }
}

DEVICE u32 first_col(u32 share, u32 quarter) {
    constexpr u32 SPAN_COLS = same_type<NARROW, halves> ? 32 : 128, SPAN_SHARES = SPAN_COLS / 16;
    return share / SPAN_SHARES * SPAN_COLS + SPAN_COLS / 4 * quarter + share % SPAN_SHARES * 4;
}

DEVICE void store_share(char* row, u32 share, const Pack<u32, QUAD_WORDS> (&quads)[4]) {
    if constexpr (ORDER == Natural) {
        UNROLL for (u32 quarter = 0; quarter < 4; quarter++) ((Pack<u32, QUAD_WORDS>*)row)[first_col(share, quarter) / 4] = quads[quarter];
    } else {
        UNROLL for (u32 word = 0; word < QUAD_WORDS; word++) {
            ((uint4*)row)[QUAD_WORDS * share + word] = {quads[0].at[word], quads[1].at[word], quads[2].at[word], quads[3].at[word]};
        }
    }
}

KERNEL(THREADS) prepare_input(const INPUT* x, const float* norm, const u32* places, char* narrow, Prepared* prepared, u32 tokens, float eps) {
    // The norm's weights come from memory, and the row only from the cache.
    if constexpr (NORM) if (blockIdx.x == 0) for (u32 col = 32 * threadIdx.x; col < COLS; col += 32 * THREADS) prefetch(norm + col);
    wait_for_inputs();
    FOR_EACH_ROW(token, (u64)tokens * INPUTS) {
        constexpr u32 TARGETS = greatest_of(COPIES, 1);
        u32 targets[TARGETS];
        UNROLL for (u32 copy = 0; copy < TARGETS; copy++) targets[copy] = COPIES > 0 ? places[token * COPIES + copy] : token;
        auto weigh = [&](RowStatistics& statistics, u32 share, u32 quarter) {
            u32 first = first_col(share, quarter);
            return statistics.weigh(load_pack<4, COLS>(x + token * COLS, first), load_norm(norm, first));
        };
        RowStatistics statistics = {};
        Quad held[HELD ? TURNS : 1][4];
        _Pragma("unroll 2") for (u32 turn = 0; turn < TURNS; turn++) {
            UNROLL for (u32 quarter = 0; quarter < 4; quarter++) held[HELD ? turn : 0][quarter] = weigh(statistics, turn * THREADS + threadIdx.x, quarter);
        }
        statistics = statistics.of_block();
        float inverse_root = statistics.inverse_root(eps), largest = fminf(fmaxf(statistics.largest, 1e-20f), 1e38f), scale, step;
        if constexpr (sizeof(NARROW) == 1) {
            scale = same_type<NARROW, i8> ? int8_scale(statistics.largest * inverse_root) * inverse_root : E4M3_MAX / largest;
            step = inverse_root / scale;
        } else {
            // A power of two brings the row within the range of f16 without rounding anything.
            int exponent = ilogbf(largest) - 14;
            scale = ldexpf(1.0f, -exponent);
            step = ldexpf(inverse_root, exponent);
        }

        int code_sum = 0;
        _Pragma("unroll 2") for (u32 turn = 0; turn < TURNS; turn++) {
            u32 share = turn * THREADS + threadIdx.x;
            if (share >= SHARES) continue;
            Pack<u32, QUAD_WORDS> quads[4];
            UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
                RowStatistics unused = {};
                quads[quarter] = narrowed<NARROW>(HELD ? held[HELD ? turn : 0][quarter] : weigh(unused, share, quarter), scale);
                if constexpr (same_type<NARROW, i8>) code_sum = dot4(0x01010101, quads[quarter].at[0], code_sum);
            }
            UNROLL for (u32 target : targets) store_share(narrow + (u64)target * PADDED_COLS * sizeof(NARROW), share, quads);
        }
        if constexpr (same_type<NARROW, i8>) code_sum = block_reduce(code_sum, 0, Sum());
        if (threadIdx.x == 0) UNROLL for (u32 target : targets) prepared[target] = {step, code_sum};
    }
}
