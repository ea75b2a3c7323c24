// The ops that map each element on its own. Defines: ACTIVATION.

enum Operator { Add, Sub, Mul, Least, Most };

// An element of `b` serves `b_run` columns. With a stride of zero, its one row serves all.
KERNEL(256) binary(const float* a, const float* b, float* out, u32 rows, u32 width, u32 b_row_stride, u32 b_run,
                   u32 op) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        float other = b[at / width * b_row_stride + (u32)(at % width) / b_run];
        float own = a[at];
        if (op == Least || op == Most) out[at] = (op == Least ? other < own : other > own) ? other : own;
        else out[at] = op == Mul ? own * other : op == Sub ? own - other : own + other;
    }
}

// With `up`, this is the gate.
KERNEL(256) activation(const float* x, const float* up, float* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = up ? gated<ACTIVATION>(x[at], up[at]) : activate<ACTIVATION>(x[at]);
}

KERNEL(256) inverse_root(const float* x, float* out, u32 rows, u32 width, float eps) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = rsqrtf(x[at] + eps);
}

KERNEL(256) iota(u32* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = at % width;
}

KERNEL(256) gather(const float* x, const u32* indices, float* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = x[(u64)indices[at / width] * width + at % width];
}

KERNEL(256) position_scales(const u32* positions, float* out, u32 rows, u32 width, float growth, u32 period, u32 is_smooth) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        out[at] = 1.0f + growth * logf(is_smooth ? fmaxf((positions[at] + 1.0f) / period, 1.0f) : 1.0f + positions[at] / period);
    }
}

// Each thread goes through all of its element's head.
KERNEL(256) softmax(const float* x, float* out, u32 rows, u32 width, u32 head_dim) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        const float* head = x + at / head_dim * head_dim;
        float top = head[0], total = 0.0f;
        for (u32 col = 1; col < head_dim; col++) top = fmaxf(top, head[col]);
        for (u32 col = 0; col < head_dim; col++) total += expf(head[col] - top);
        out[at] = expf(x[at] - top) / total;
    }
}

// For each position, `width / 2` cosines and then as many sines.
KERNEL(256) rotations(const u32* positions, const float* frequencies, float* out, u32 rows, u32 width, u32 axes,
                      float magnitude) {
    wait_for_inputs();
    u32 half = width / 2;
    FOR_EACH_ELEMENT(at, (u64)rows * half) {
        float angle = 0.0f;
        for (u32 axis = 0; axis < axes; axis++) angle += __fmul_rn(positions[at / half * axes + axis], frequencies[axis * half + at % half]);
        float sine, cosine, *row = out + at / half * width;
        sincosf(angle, &sine, &cosine);
        row[at % half] = cosine * magnitude;
        row[half + at % half] = sine * magnitude;
    }
}
