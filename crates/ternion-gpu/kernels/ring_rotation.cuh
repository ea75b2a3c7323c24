// The Hadamard transform of a link's input. Each warp transforms its own spans, and leaves them in shared memory. Each then mixes the
// spans of one block into two of the result's. Defines: ROTATED_SPANS, those of a block, or zero; SIGNED, if there are signs; and
// REORDERED, if the spans come in another order.

constexpr bool ROTATED = ROTATED_SPANS > 0;
static_assert(!ROTATED || (ROTATED_SPANS >= 2 && ROTATED_SPANS <= 2 * WARPS && TOKENS == 1 && PANELS == 1));

// Two for each warp, with a quad for each lane.
typedef Quad StagedSpans[ROTATED ? 2 * WARPS : 1][ROTATED ? WARP : 1];

// Shuffles would take longer than the rest of a link's start, so tensor cores exchange the lanes' elements. A span is the
// instruction's B, and its result lies so that it can be one again. Lane 4g + t has elements 16g + 4t + j before and after.
struct SpanTransform {
    // The first mixes those of one g, and the second those of one t and j.
    uint4 first, second;

    // `entry(row, k)` is in bf16. Column 2t + j % 2 + j / 2 * 8 meets a lane's element j, and is given here as k = 4t + j.
    template <class Entry> static __device__ uint4 matrix(Entry entry) {
        u32 g = threadIdx.x % WARP / 4, k = threadIdx.x % 4 * 4;
        auto pair = [&](u32 row, u32 j) { return entry(row, k + j) | entry(row, k + j + 1) << 16; };
        return {pair(g, 0), pair(g + 8, 0), pair(g, 2), pair(g + 8, 2)};
    }

    __device__ SpanTransform() {
        auto unit = [](u32 a, u32 b) { return 0x3f80u | __popc(a & b) % 2 << 15; };
        // Row 8h + 2t + e of the first ends as element 2h + e of lane t. In between, its columns are the elements' g.
        first = matrix([&](u32 row, u32 k) { return unit(row % 8 / 2 * 4 + row / 8 * 2 + row % 2, k); });
        second = matrix([&](u32 row, u32 k) { return row / 8 == k / 2 % 2 ? unit(row % 8, k / 4 * 2 + k % 2) : 0; });
    }

    // Each number goes as two of bf16, which keep 16 of its bits and all of its range.
    static __device__ Quad times(uint4 matrix, Quad x) {
        u32 highs[2], lows[2];
        UNROLL for (u32 i = 0; i < 2; i++) {
            auto rest = [&](u32 j) { return x.at[j] - __uint_as_float(__float_as_uint(x.at[j]) & 0xffff0000); };
            highs[i] = __byte_perm(__float_as_uint(x.at[2 * i]), __float_as_uint(x.at[2 * i + 1]), 0x7632);
            asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(lows[i]) : "f"(rest(2 * i)), "f"(rest(2 * i + 1)));
        }
        Quad result = {};
        mma<bf16>(result.at, matrix, lows[0], lows[1]);
        mma<bf16>(result.at, matrix, highs[0], highs[1]);
        return result;
    }

    __device__ Quad operator()(Quad x) const { return times(second, times(first, x)); }
};

// A warp's two spans of the result, which lie half a block apart. The division by the root of its size is left to the sums.
struct MixedSpans {
    static constexpr u32 APART = greatest_of(ROTATED_SPANS / 2, 1);
    u32 block = threadIdx.x / WARP / APART * ROTATED_SPANS, within = threadIdx.x / WARP % APART;
    Quad quads[2];

    __device__ MixedSpans(const StagedSpans& staged) {
        Quad halves[2] = {};
        UNROLL for (u32 span = 0; span < ROTATED_SPANS; span++) {
            Quad x = staged[block + span][threadIdx.x % WARP];
            float sign = __popc(span & within) % 2 ? -1.0f : 1.0f;
            UNROLL for (u32 j = 0; j < 4; j++) halves[span / APART].at[j] += sign * x.at[j];
        }
        UNROLL for (u32 j = 0; j < 4; j++) quads[0].at[j] = halves[0].at[j] + halves[1].at[j], quads[1].at[j] = halves[0].at[j] - halves[1].at[j];
    }

    // Among the staged ones.
    __device__ u32 span(u32 i) const { return block + within + i * APART; }
};
