// The ops that map each element on its own. Defines: ACTIVATION.

enum Operator { Add, Sub, Mul };

// Element (row, col) of `b` is at row * b_row_stride + col * b_col_stride, so a stride of zero repeats it.
KERNEL(256) binary(const float* a, const float* b, float* out, u32 rows, u32 width, u32 b_row_stride, u32 b_col_stride,
                   Operator op) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        float other = b[at / width * b_row_stride + at % width * b_col_stride];
        out[at] = op == Mul ? a[at] * other : op == Sub ? a[at] - other : a[at] + other;
    }
}

// With `up`, this is the gate.
KERNEL(256) activation(const float* x, const float* up, float* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = activate<ACTIVATION>(x[at]) * (up ? up[at] : 1.0f);
}

KERNEL(256) inverse_root(const float* x, float* out, u32 rows, u32 width, float eps) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = rsqrtf(x[at] + eps);
}

KERNEL(256) gather(const float* x, const u32* indices, float* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = x[(u64)indices[at / width] * width + at % width];
}
