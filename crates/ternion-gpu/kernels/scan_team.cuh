// A row of the state in the registers of a team of TEAM lanes, each with every TEAMth quad. Defines: TEAM, THREADS.

constexpr u32 TEAMS = THREADS / TEAM, QUADS = div_ceil(KEY_DIM, 4 * TEAM);

typedef Pack<float, 4> Quad;

// This lane's share of a key, a query or a row of the state. It is zero past the end.
struct Share {
    Quad quads[QUADS];

    __device__ float& operator[](u32 i) { return quads[i / 4].at[i % 4]; }
    __device__ float operator[](u32 i) const { return quads[i / 4].at[i % 4]; }
};

DEVICE u32 first_column(u32 quad) { return 4 * (quad * TEAM + threadIdx.x % TEAM); }

// A null `row` gives zeros.
template <bool ALIGNED> DEVICE Share load_share(const float* row) {
    Share share = {};
    if (!row) return share;
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        if constexpr (ALIGNED) share.quads[quad] = load_pack<4, KEY_DIM>(row, first_column(quad));
        else UNROLL for (u32 i = 0; i < 4; i++) if (first_column(quad) + i < KEY_DIM) share[4 * quad + i] = row[first_column(quad) + i];
    }
    return share;
}

DEVICE Share load_state(const Sequence& sequence, u32 head, u32 row) {
    return load_share<true>(sequence.before && row < VALUE_DIM ? sequence.before + (u64)(head * VALUE_DIM + row) * KEY_DIM : nullptr);
}

DEVICE void store_state(const Sequence& sequence, u32 head, u32 row, const Share& state) {
    if (row >= VALUE_DIM) return;
    float* to = sequence.after + (u64)(head * VALUE_DIM + row) * KEY_DIM;
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        if constexpr (KEY_DIM % 4 == 0) {
            if (first_column(quad) < KEY_DIM) *(Quad*)(to + first_column(quad)) = state.quads[quad];
        } else {
            UNROLL for (u32 i = 0; i < 4; i++) if (first_column(quad) + i < KEY_DIM) to[first_column(quad) + i] = state[4 * quad + i];
        }
    }
}

DEVICE float team_dot(const Share& a, const Share& b) {
    // Four sums keep the chain of dependent additions short.
    float sums[4] = {};
    UNROLL for (u32 i = 0; i < 4 * QUADS; i++) sums[i % 4] += a[i] * b[i];
    return warp_reduce<TEAM>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
}

// What all the rows of a head need of one token.
struct Token {
    Share query, key;
    Gates gates;

    __device__ void load(const Scan& scan, u64 token, u32 head) {
        constexpr bool ALIGNED = HEADS * VALUE_DIM % 4 == 0;
        query = load_share<ALIGNED>(scan.query(token, head));
        key = load_share<ALIGNED>(scan.key(token, head));
        gates = scan.load_gates(token, head);
    }

    // Makes what `load` gave ready for `advance`.
    __device__ void prepare(const Scan& scan, u32 head) {
        gates = scan.activate_gates(gates, head);
        if constexpr (DELTA) {
            float of_query = query_factor(team_dot(query, query)), of_key = key_factor(team_dot(key, key));
            UNROLL for (u32 i = 0; i < 4 * QUADS; i++) query[i] *= of_query, key[i] *= of_key;
        }
    }

    // Updates one row, whose element of the values is `v`, and returns its output before the skip.
    __device__ float advance(Share& state, float v) const {
        float update = gates.strength * (DELTA ? v - gates.decay * team_dot(state, key) : v);
        UNROLL for (u32 i = 0; i < 4 * QUADS; i++) state[i] = state[i] * gates.decay + update * key[i];
        return team_dot(state, query);
    }
};
