// Reading a product's input: the norm, and int8 quantization. Defines: COLS, NORM.

typedef Pack<float, 4> Quad;

// One pass over a row gives both the norm and the quantization's scale, since the norm's root is the same all along it.
struct RowStatistics {
    float squares;
    float largest;

    // Takes four more inputs, and returns them times the norm's weights.
    template <class T> __device__ Quad weigh(Pack<T, 4> x, Quad weights) {
        Quad weighted;
        UNROLL for (u32 i = 0; i < 4; i++) {
            float wide = to_float(x.at[i]);
            weighted.at[i] = NORM ? wide * weights.at[i] : wide;
            if (NORM) squares += wide * wide;
            // This only carries on a NaN, of the input or of the weight, which the largest magnitude would drop.
            squares += weighted.at[i] * 0.0f;
            largest = fmaxf(largest, fabsf(weighted.at[i]));
        }
        return weighted;
    }

    // Those of all the block's threads together.
    __device__ RowStatistics of_block() const {
        __shared__ RowStatistics of_warp[WARP];
        RowStatistics mine = {warp_reduce(squares, Sum()), warp_reduce(largest, Max())};
        __syncthreads();  // An earlier row's have been read.
        if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = mine;
        __syncthreads();
        mine = threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : RowStatistics{};
        return {warp_reduce(mine.squares, Sum()), warp_reduce(mine.largest, Max())};
    }

    // What the weighted inputs still have to be multiplied by.
    __device__ float inverse_root(float eps) const { return NORM ? rsqrtf(squares / COLS + eps) : 1.0f + squares; }
};

DEVICE Quad load_norm(const float* weights, u32 first) { return NORM ? load_pack<4, COLS>(weights, first) : Quad{}; }

DEVICE u32 quantize_quad(Quad x, float scale) {
    u32 codes = 0;
    UNROLL for (u32 i = 0; i < 4; i++) codes |= (__float2int_rn(x.at[i] * scale) & 255u) << 8 * i;
    return codes;
}
