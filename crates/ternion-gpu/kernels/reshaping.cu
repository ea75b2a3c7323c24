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

enum Pooling { Mean, First, Last, Largest, RootMean, WeightedMean };

KERNEL(256) pool(const float* x, const uint2* spans, const u32* skipped, float* out, u32 rows, u32 width, u32 pooling) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) {
        uint2 span = spans[at / width];
        u32 start = pooling == Last ? span.y - 1 : skipped[at / width], end = pooling == First ? start + 1 : span.y;
        float sum = 0.0f, total = 0.0f, largest = MINUS_INFINITY;
        _Pragma("unroll 8") for (u32 index = start; index < end; index++) {
            float term = x[(u64)(span.x + index) * width + at % width], weight = pooling == WeightedMean ? index + 1 : 1;
            sum += weight * term, total += weight;
            if (term > largest || term != term) largest = term;
        }
        out[at] = pooling == Largest ? largest : sum / (pooling == RootMean ? sqrtf(total) : total);
    }
}
