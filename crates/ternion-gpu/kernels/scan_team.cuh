// A row of the state in the registers of a team of TEAM lanes, each with every TEAMth quad. Defines: TEAM, THREADS.

constexpr u32 TEAMS = THREADS / TEAM, QUADS = div_ceil(KEY_DIM, 4 * TEAM);

typedef Pack<float, 4> Quad;

// This lane's share of a key, a query or a row of the state. It is zero past the end.
struct Share {
    Quad quads[QUADS];

    __device__ float& operator[](u32 i) { return quads[i / 4].at[i % 4]; }
    __device__ float operator[](u32 i) const { return quads[i / 4].at[i % 4]; }
};

// The teams of a warp take turns among its lanes. Neighbours then read the same shared memory, at twice the rate.
constexpr u32 TURN = WARP / TEAM;
DEVICE u32 team_index() { return threadIdx.x / WARP * TURN + threadIdx.x % TURN; }
DEVICE u32 team_lane() { return threadIdx.x % WARP / TURN; }

DEVICE u32 first_column(u32 quad) { return 4 * (quad * TEAM + team_lane()); }

template <bool ALIGNED> DEVICE Share load_share(const float* row) {
    Share share = {};
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        if constexpr (ALIGNED) share.quads[quad] = load_pack<4, KEY_DIM>(row, first_column(quad));
        else UNROLL for (u32 i = 0; i < 4; i++) if (first_column(quad) + i < KEY_DIM) share[4 * quad + i] = row[first_column(quad) + i];
    }
    return share;
}

DEVICE Share load_state(const Sequence& sequence, u32 head, u32 row) {
    if (!sequence.before || row >= VALUE_DIM) return {};
    return load_share<true>(sequence.before + (u64)(head * VALUE_DIM + row) * KEY_DIM);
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

// This lane's part of a dot product.
DEVICE float lane_dot(const Share& a, const Share& b) {
    // Two sums keep the chain of dependent additions short.
    float sums[2] = {};
    UNROLL for (u32 i = 0; i < 4 * QUADS; i++) sums[i % 2] += a[i] * b[i];
    return sums[0] + sums[1];
}

// Each lane gets the team's sum of each part. Exchanges keep their order, so taking the parts in turn overlaps them.
template <u32 COUNT> DEVICE void team_sums(float (&parts)[COUNT]) {
    UNROLL for (u32 mask = TURN; mask < WARP; mask *= 2) {
        float others[COUNT];
        UNROLL for (u32 i = 0; i < COUNT; i++) others[i] = from_lane_xor(parts[i], mask);
        UNROLL for (u32 i = 0; i < COUNT; i++) parts[i] += others[i];
    }
}

// Of a query or a key in the input.
DEVICE Share load_head(const float* head) { return load_share<HEADS * VALUE_DIM % 4 == 0>(head); }
