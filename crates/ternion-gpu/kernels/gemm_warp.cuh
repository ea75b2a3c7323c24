// The steps of `gemm.cu` on the instructions that a warp issues alone.

// The steps that other warps may still be reading once this one has the next.
constexpr u32 LAGGING = 0;

DEVICE void publish_copies() {}

// An expert's tile is often far from full, so its empty fragments are left out, two at a time.
template <u32 FRAGMENTS> DEVICE void multiply_fragments(TokenPanels tokens, const WarpWeights& weights, u32 count, Sums& sums) {
    if constexpr (ROUTING == Grouped && FRAGMENTS > 2) {
        if (warp_token() + 8 * FRAGMENTS - 16 >= count) return multiply_fragments<FRAGMENTS - 2>(tokens, weights, count, sums);
    }
    u32 lane = threadIdx.x % WARP;
    UNROLL for (u32 part = 0; part < PARTS; part++) {
        uint4 b[FRAGMENTS];
        UNROLL for (u32 j = 0; j < FRAGMENTS; j++) {
            b[j] = load_matrices<false>(tokens.at(warp_token() + lane % 8, 4 * part + lane / 8) + 8 * j * tokens.ROW);
        }
        UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
            Operands a = weights.part(i, part);
            UNROLL for (u32 j = 0; j < FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], a.first, b[j].x, b[j].y);
            UNROLL for (u32 j = 0; j < FRAGMENTS; j++) mma<WEIGHT>(sums[i][j], a.second, b[j].z, b[j].w);
        }
    }
}

struct Multiplier {
    Sums sums = {};
    WarpWeights weights;

    __device__ void begin() {}

    template <class Refill, class LoadNext> __device__ void step(TokenPanels tokens, u32 count, Refill refill, LoadNext load_next) {
        refill();
        multiply_fragments<TOKEN_FRAGMENTS>(tokens, weights, count, sums);
        load_next();
    }
};
