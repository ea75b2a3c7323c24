// Ops that need one statistic of a row. A block takes a row. Defines: INPUT, and KEPT, which is how many of its columns
// a thread holds in registers, so that a usual row takes one trip to memory.

// Weights do not depend on the op before, so they are fetched ahead of it.
DEVICE void prefetch_weights(const float* weight, u32 width) {
    if (blockIdx.x == 0) for (u32 col = 32 * threadIdx.x; col < width; col += 32 * blockDim.x) prefetch(weight + col);
}

// Calls `store(col, x, norm(x), other(col))` for each column of the row `x = input(col)`.
template <class Input, class Other, class Store>
DEVICE void normalize_row(const float* weight, u32 width, float eps, Input input, Other other, Store store) {
    float kept[KEPT], weights[KEPT], others[KEPT], squares = 0.0f;
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        u32 col = least_of(i * blockDim.x + threadIdx.x, width - 1);
        kept[i] = input(col), weights[i] = weight[col], others[i] = other(col);
    }
    UNROLL for (u32 i = 0; i < KEPT; i++) squares += i * blockDim.x + threadIdx.x < width ? kept[i] * kept[i] : 0.0f;
    u32 rest = KEPT * blockDim.x + threadIdx.x;
    for (u32 col = rest; col < width; col += blockDim.x) squares += input(col) * input(col);
    float inverse_root = 1.0f / sqrtf(block_reduce(squares, 0.0f, Sum()) / width + eps);
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        u32 col = i * blockDim.x + threadIdx.x;
        if (col < width) store(col, kept[i], kept[i] * inverse_root * weights[i], others[i]);
    }
    for (u32 col = rest; col < width; col += blockDim.x) {
        float x = input(col);
        store(col, x, x * inverse_root * weight[col], other(col));
    }
}

// With `b`, the input is `a + b`, which is also stored in `sum`. Each of a token's heads is a row.
KERNEL(512) rms_norm(const INPUT* a, const float* b, const float* weight, float* sum, float* out, u32 tokens, u32 heads,
                     u32 width, float eps) {
    prefetch_weights(weight, width);
    wait_for_inputs();
    FOR_EACH_ROW(row, (u64)tokens * heads) {
        u64 start = row * width;
        auto input = [&](u32 col) { return to_float(a[start + col]) + (b ? b[start + col] : 0.0f); };
        auto store = [&](u32 col, float x, float normed, float) {
            out[start + col] = normed;
            if (b) sum[start + col] = x;
        };
        normalize_row(weight, width, eps, input, [](u32) { return 0.0f; }, store);
    }
}

// `(residual + norm(x)) * scale`.
KERNEL(512) norm_add(const INPUT* x, const float* weight, const float* residual, const float* scale, float* out, u32 rows,
                     u32 width, float eps) {
    prefetch_weights(weight, width);
    float factor = scale ? *scale : 1.0f;
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        u64 start = row * width;
        auto input = [&](u32 col) { return to_float(x[start + col]); };
        auto store = [&](u32 col, float, float normed, float added) { out[start + col] = (added + normed) * factor; };
        normalize_row(weight, width, eps, input, [&](u32 col) { return residual[start + col]; }, store);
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
