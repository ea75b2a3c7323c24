// Heads on their way to attention. Queries and keys get a norm if NORMED, and then RoPE on the first ROTATED elements.
// Values get a norm if VALUES_NORMED.

struct NewKv {
    const float* k;
    const float* v;
    // For each token, its cosines and then its sines.
    const float* rotations;
    const float* q_norm;
    const float* k_norm;
    const float* v_norm;
    float q_eps;
    float k_eps;
    float v_eps;
    // A launch packs its arguments, and would not leave this room by itself.
    u32 padding;
};

template <bool IS_NORMED, int TURNED> struct Head {
    const float *x, *norm, *rotation;
    float inverse_root = 1.0f;

    // The whole warp takes part.
    __device__ Head(const float* x, const float* norm, float eps, const float* rotation) : x(x), norm(norm), rotation(rotation) {
        if constexpr (IS_NORMED) {
            float squares = 0.0f;
            UNROLL for (u32 first = 0; first < HEAD_DIM; first += WARP) {
                u32 at = first + threadIdx.x % WARP;
                if (at < HEAD_DIM) squares += x[at] * x[at];
            }
            inverse_root = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + eps);
        }
    }

    __device__ float normed(u32 at) const { return IS_NORMED ? x[at] * inverse_root * norm[at] : x[at]; }

    __device__ float operator[](u32 at) const {
        constexpr int HALF = TURNED / 2;
        if ((int)at >= TURNED) return normed(at);
        bool is_first = (int)at < HALF;
        u32 pair = is_first ? at : at - HALF;
        float partner = normed(is_first ? at + HALF : pair);
        return normed(at) * rotation[pair] + (is_first ? -partner : partner) * rotation[HALF + pair];
    }
};

DEVICE Head<NORMED, ROTATED> query_head(const NewKv& incoming, const float* q, u64 token, u32 head, u32 heads) {
    return {q + (token * heads + head) * HEAD_DIM, incoming.q_norm, incoming.q_eps, incoming.rotations + token * ROTATED};
}

DEVICE Head<NORMED, ROTATED> key_head(const NewKv& incoming, u64 token, u32 head, u32 heads) {
    return {incoming.k + (token * heads + head) * HEAD_DIM, incoming.k_norm, incoming.k_eps, incoming.rotations + token * ROTATED};
}

// Either of those, with no branch.
DEVICE Head<NORMED, ROTATED> query_or_key(const NewKv& incoming, const float* q, u64 token, bool is_key, u32 head, u32 heads, u32 kv_head, u32 kv_heads) {
    const float* x = is_key ? incoming.k + (token * kv_heads + kv_head) * HEAD_DIM : q + (token * heads + head) * HEAD_DIM;
    return {x, is_key ? incoming.k_norm : incoming.q_norm, is_key ? incoming.k_eps : incoming.q_eps, incoming.rotations + token * ROTATED};
}

DEVICE Head<VALUES_NORMED, 0> value_head(const NewKv& incoming, u64 token, u32 head, u32 heads) {
    return {incoming.v + (token * heads + head) * HEAD_DIM, incoming.v_norm, incoming.v_eps, nullptr};
}

// Each lane gets every 32nd element of a `Head`, and zeros past its end.
template <u32 COUNT, class From> DEVICE void load_head(float (&elements)[COUNT], const From& from) {
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32 at = i * WARP + threadIdx.x % WARP;
        elements[i] = at < HEAD_DIM ? from[at] : 0.0f;
    }
}
