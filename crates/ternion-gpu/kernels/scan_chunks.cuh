// A scan over many tokens on the tensor cores, in chunks of 32. `scan_chunk_terms` works out what needs no state, for all
// chunks at once, and `scan_chunked` then walks them. Defines: PADDED_DIM, which is KEY_DIM rounded up to 64.
//
// With S a row of the state before the chunk, v its values, and k and q of length one at most:
//   r[i] = strength[i] * v[i] - recall[i] * S.k[i]
//   output[i] = of_query[i] * (decay[i] * S.q[i] + sum(mix[i][j] * r[j])) + skip * v[i]
//   S after the chunk = decay[last] * S + sum(carry[i][j] * r[j] * k[i])
// Under Mamba2's rule nothing is recalled, and carry is diagonal.

constexpr u32 CHUNK = 32;
// No element of k, q, mix or carry is over one. They are stored times this, which keeps their low halves exact.
constexpr float LIFT = 4096.0f;

struct alignas(16) Scalars {
    float strength;
    union { float recall, carry; };
    float of_query, decay;
};

template <u32 WIDTH> struct alignas(16) HalvedRow { f16 high[WIDTH], low[WIDTH]; };

// What the first kernel leaves for the second, for one token.
struct alignas(128) Terms {
    HalvedRow<PADDED_DIM> keys[KEY_HEADS], queries[KEY_HEADS];
    HalvedRow<CHUNK> mix[HEADS], carry[DELTA ? HEADS : 1];
    Scalars scalars[HEADS];
};
static_assert(sizeof(Terms) == TERMS_BYTES);

typedef HalvedRows<CHUNK, PADDED_DIM> Vectors;
typedef HalvedRows<CHUNK, CHUNK> Square;
