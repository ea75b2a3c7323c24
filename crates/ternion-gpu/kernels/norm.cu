// Ops that need one statistic of a row. A block takes a row. Defines: INPUT.

// With `b`, the input is `a + b`, which is also stored in `sum`. Each of a token's heads is a row.
KERNEL(512) rms_norm(const INPUT* a, const float* b, const float* weight, float* sum, float* out, u32 tokens, u32 heads,
                     u32 width, float eps) {
    wait_for_inputs();
    FOR_EACH_ROW(row, (u64)tokens * heads) {
        u64 start = row * width;
        auto input = [&](u32 col) { return b ? to_float(a[start + col]) + b[start + col] : to_float(a[start + col]); };
        float squares = 0.0f;
        _Pragma("unroll 4") for (u32 col = threadIdx.x; col < width; col += blockDim.x) squares += input(col) * input(col);
        float inverse_root = 1.0f / sqrtf(block_reduce(squares, 0.0f, Sum()) / width + eps);
        for (u32 col = threadIdx.x; col < width; col += blockDim.x) {
            float x = input(col);
            out[start + col] = x * inverse_root * weight[col];
            if (b) sum[start + col] = x;
        }
    }
}

KERNEL(512) quantize(const INPUT* x, i8* codes, float* steps, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        u64 start = row * width;
        float largest = 0.0f, zero_or_nan = 0.0f;
        for (u32 col = threadIdx.x; col < width; col += blockDim.x) {
            largest = fmaxf(largest, fabsf(to_float(x[start + col])));
            zero_or_nan += 0.0f * to_float(x[start + col]);
        }
        float scale = int8_scale(block_reduce(largest, 0.0f, Max()));
        for (u32 col = threadIdx.x; col < width; col += blockDim.x) {
            codes[start + col] = __float2int_rn(to_float(x[start + col]) * scale);
        }
        // Codes cannot hold a NaN, so the step carries it on.
        zero_or_nan = block_reduce(zero_or_nan, 0.0f, Sum());
        if (threadIdx.x == 0) steps[row] = 1.0f / scale + zero_or_nan;
    }
}
