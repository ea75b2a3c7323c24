// A run of small ops, with a block for each row. Each value is a function from a column to its element, so nothing lies between the
// ops but the few numbers that a whole part of a row needs, in shared memory. With few rows, the blocks along the grid's second axis each
// find those for themselves, and share the outputs. Defines: THREADS; PREFETCHES and STATEMENTS, which `select/rowwise.rs` writes.

constexpr u32 WARPS = THREADS / WARP;

struct Values {
    const float* inputs[24];
    float* outputs[8];
};

// These keep a NaN in `a`.
DEVICE float lesser(float a, float b) { return b < a ? b : a; }
DEVICE float greater(float a, float b) { return b > a ? b : a; }

// Sets `held` to a short value, so that the many columns which read an element do not each work it out.
template <u32 WIDTH, class Value> DEVICE void hold(float (&held)[WIDTH], Value value) {
    for (u32 col = threadIdx.x; col < WIDTH; col += THREADS) held[col] = value(col);
    __syncthreads();
}

// Sets `held` to `finish(mean)` of each of HEADS runs of DIM columns. Fewer heads than warps have several warps each.
template <u32 DIM, u32 HEADS, class Value, class Finish> DEVICE void hold_means(float (&held)[HEADS], Value value, Finish finish) {
    constexpr u32 TEAM = least_of(greatest_of(WARPS / HEADS, 1), div_ceil(DIM, WARP)), TEAMS = WARPS / TEAM, LANES = TEAM * WARP;
    __shared__ float of_warp[WARPS];
    _Pragma("unroll 2") for (u32 head = threadIdx.x / LANES; head < HEADS && threadIdx.x < TEAMS * LANES; head += TEAMS) {
        float sum = 0.0f;
        _Pragma("unroll 10") for (u32 first = 0; first < DIM; first += LANES) {
            u32 col = first + threadIdx.x % LANES;
            float term = value(head * DIM + least_of(col, DIM - 1));
            sum += col < DIM ? term : 0.0f;
        }
        sum = warp_reduce(sum, Sum());
        if (threadIdx.x % WARP == 0 && TEAM == 1) held[head] = finish(sum / DIM);
        if (threadIdx.x % WARP == 0 && TEAM > 1) of_warp[threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if constexpr (TEAM > 1) hold(held, [&](u32 head) {
        float sum = 0.0f;
        UNROLL for (u32 warp = 0; warp < TEAM; warp++) sum += of_warp[head * TEAM + warp];
        return finish(sum / DIM);
    });
}

template <u32 DIM, class Value> DEVICE float softmax_at(Value value, u32 col) {
    u32 first = col / DIM * DIM;
    float top = value(first), total = 0.0f;
    _Pragma("unroll 8") for (u32 at = 1; at < DIM; at++) top = fmaxf(top, value(first + at));
    _Pragma("unroll 8") for (u32 at = 0; at < DIM; at++) total += expf(value(first + at) - top);
    return expf(value(col) - top) / total;
}

template <u32 PARTS, u32 COLS, class Parts, class Shares> DEVICE float weighted_sum_at(Parts x, Shares shares, u32 col) {
    float sum = 0.0f;
    UNROLL for (u32 part = 0; part < PARTS; part++) sum += x(part * COLS + col % COLS) * shares(col / COLS * PARTS + part);
    return sum;
}

// Several elements are worked out before any is stored, so that their loads go together.
template <u32 WIDTH, class Value> DEVICE void store(float* out, Value value) {
    constexpr u32 BATCH = least_of(div_ceil(WIDTH, THREADS), 3);
    _Pragma("unroll 1") for (u32 first = blockIdx.y * BATCH * THREADS + threadIdx.x; first < WIDTH; first += gridDim.y * BATCH * THREADS) {
        float elements[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) elements[i] = value(least_of(first + i * THREADS, WIDTH - 1));
        UNROLL for (u32 i = 0; i < BATCH; i++) if (first + i * THREADS < WIDTH) out[first + i * THREADS] = elements[i];
    }
}

// A vector does not depend on the op before, so it is fetched ahead of it.
DEVICE void prefetch_vector(const float* vector, u32 width) {
    if (blockIdx.x + blockIdx.y == 0) for (u32 col = 32 * threadIdx.x; col < width; col += 32 * THREADS) prefetch(vector + col);
}

KERNEL(THREADS) rowwise(Values values, u32 rows) {
    PREFETCHES
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        STATEMENTS
        __syncthreads();  // What this row holds has been read.
    }
}
