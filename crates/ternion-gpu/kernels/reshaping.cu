// The ops that cut, join, replace and pool rows. A thread takes an element of the output.

KERNEL(256) slice(const float* x, float* out, u32 rows, u32 width, u32 head_dim, u32 start, u32 kept) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = x[at / kept * head_dim + start + at % kept];
}

KERNEL(256) join(const float* a, const float* b, float* out, u32 rows, u32 width, u32 a_dim, u32 b_dim) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        u64 head = at / (a_dim + b_dim);
        u32 col = at % (a_dim + b_dim);
        out[at] = col < a_dim ? a[head * a_dim + col] : b[head * b_dim + col - a_dim];
    }
}

KERNEL(256) replace(const float* x, const u32* flags, const float* replacements, float* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = flags[at / width] ? replacements[at] : x[at];
}

enum Pooling { Mean, First, Last };

KERNEL(256) pool(const float* x, const uint2* spans, float* out, u32 rows, u32 width, u32 pooling) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        uint2 span = spans[at / width];
        u64 first = pooling == Last ? span.x + span.y - 1 : span.x;
        u32 count = pooling == Mean ? span.y : 1;
        float sum = 0.0f;
        for (u32 token = 0; token < count; token++) sum += x[(first + token) * width + at % width];
        out[at] = sum / count;
    }
}
