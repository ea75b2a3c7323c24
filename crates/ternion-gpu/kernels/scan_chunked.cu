// The walk of `scan_chunks.cuh`. A team of four warps keeps 16 rows of a head's state in registers, each warp a quarter
// of the columns. Each also reads the values and writes the outputs of a quarter of a chunk's tokens.
// Defines: TEAMS, in a block.

constexpr u32 TEAM_WARPS = 4, THREADS = TEAMS * TEAM_WARPS * WARP;
constexpr u32 TOKEN_TILES = CHUNK / 8, STATE_TILES = PADDED_DIM / TEAM_WARPS / 8;
static_assert(TOKEN_TILES == TEAM_WARPS);

// One chunk's terms in shared memory.
struct Stage {
    static constexpr u32 BYTES = 2 * Vectors::BYTES + (1 + DELTA) * Square::BYTES;
    Vectors keys, queries;
    Square mix, carry;

    __device__ Stage(Shared start)
        : keys{{start}}, queries{{start + Vectors::BYTES}}, mix{{start + 2 * Vectors::BYTES}}, carry{{mix.start + Square::BYTES}} {}

    // Tokens past the end are zero, so they change nothing.
    __device__ void start_fetch(const Terms* terms, u32 count, u32 head, Shared scalars) const {
        u32 lane = threadIdx.x % 8;
        UNROLL for (u32 first = 0; first < CHUNK; first += THREADS / 8) {
            u32 token = first + threadIdx.x / 8;
            const Terms& from = terms[least_of(token, count - 1)];
            auto fetch = [&](auto rows, const auto& row) {
                UNROLL for (u32 chunk = 0; chunk < sizeof(row) / 16; chunk += 8) {
                    start_copy_or_zero<16>(rows.at(token, lane) + chunk / 8 * rows.PANEL, (const uint4*)&row + lane + chunk, token < count);
                }
            };
            fetch(keys, from.keys[key_head(head)]), fetch(queries, from.queries[key_head(head)]), fetch(mix, from.mix[head]);
            if constexpr (DELTA) fetch(carry, from.carry[head]);
            if (lane == 0) start_copy_or_zero<16>(scalars + token * sizeof(Scalars), &from.scalars[head], token < count);
        }
        end_copy_group();
    }
};

// What the warps of a team add up, by the warp that wrote it, tile of tokens and lane.
struct Parts {
    typedef Pack<float, 4> OfLanes[WARP];
    OfLanes read[TEAM_WARPS][TOKEN_TILES], r[DELTA ? TEAM_WARPS : 1][TOKEN_TILES];

    template <u32 COUNT> static __device__ void add_up(Tile& sums, const OfLanes (&parts)[COUNT][TOKEN_TILES], u32 tile) {
        UNROLL for (u32 warp = 0; warp < COUNT; warp++) {
            Pack<float, 4> part = parts[warp][tile][threadIdx.x % WARP];
            UNROLL for (u32 i = 0; i < 4; i++) sums[i] = warp == 0 ? part.at[i] : sums[i] + part.at[i];
        }
    }
};

// This follows the two stages.
struct Exchange {
    Scalars scalars[2][CHUNK];
    Parts parts[TEAMS];
};

// A warp's share of the state.
struct StateShare {
    Tile tiles[STATE_TILES];

    static __device__ u32 quarter() { return threadIdx.x / WARP % TEAM_WARPS; }
    // Where element `i` of a lane's tile lies.
    static __device__ u32 row(u32 i) { return threadIdx.x / (TEAM_WARPS * WARP) * 16 + i / 2 * 8 + threadIdx.x % WARP / 4; }
    static __device__ u32 column(u32 tile, u32 i) { return 8 * tile + threadIdx.x % 4 * 2 + i % 2; }

    // Visits each pair of neighbours that exists, with its place in a copy of the state.
    template <class Visit> __device__ void for_each_pair(u32 head, u32 first_row, Visit visit) {
        UNROLL for (u32 i = 0; i < 4 * STATE_TILES; i += 2) {
            u32 y = first_row + row(i % 4), x = column(quarter() * STATE_TILES + i / 4, 0);
            if (y < VALUE_DIM && x < KEY_DIM) visit(&tiles[i / 4][i % 4], (u64)(head * VALUE_DIM + y) * KEY_DIM + x);
        }
    }

    // Leaves this warp's parts of r and of S.q.
    __device__ void recall(const Stage& stage, const Scalars* scalars, const Tile& values, Parts& parts) const {
        Scaling scaling(tiles);
        Tile with_keys[TOKEN_TILES] = {}, with_queries[TOKEN_TILES] = {};
        UNROLL for (u32 i = 0; i < STATE_TILES / 2; i++) {
            Left left = left_of(tiles[2 * i], tiles[2 * i + 1], scaling.up);
            u32 step = quarter() * STATE_TILES / 2 + i;
            UNROLL for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
                if constexpr (DELTA) add_product(with_keys[tile], left, stage.keys.transposed(tile, step));
                add_product(with_queries[tile], left, stage.queries.transposed(tile, step));
            }
        }
        u32 lane = threadIdx.x % WARP;
        float down = scaling.down / LIFT;
        Pack<float, 4> written;
        UNROLL for (u32 i = 0; i < 4; i++) written.at[i] = scalars[column(quarter(), i)].strength * values[i];
        if constexpr (!DELTA) parts.r[0][quarter()][lane] = written;
        UNROLL for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
            Pack<float, 4> r, read;
            UNROLL for (u32 i = 0; i < 4; i++) {
                r.at[i] = (tile == quarter() ? written.at[i] : 0.0f) - scalars[column(tile, i)].recall * down * with_keys[tile][i];
                read.at[i] = down * with_queries[tile][i];
            }
            if constexpr (DELTA) parts.r[quarter()][tile][lane] = r;
            parts.read[quarter()][tile][lane] = read;
        }
    }

    // Takes the state through the chunk, and gives the outputs without their skip.
    __device__ void advance(const Stage& stage, const Scalars* scalars, u32 count, const Parts& parts, Tile& outputs) {
        Tile r[TOKEN_TILES], carried[TOKEN_TILES] = {}, mixed = {}, added[STATE_TILES] = {};
        UNROLL for (u32 tile = 0; tile < TOKEN_TILES; tile++) Parts::add_up(r[tile], parts.r, tile);
        Parts::add_up(outputs, parts.read, quarter());
        // It leaves room for `carried`, which is at most CHUNK times as large.
        Scaling scaling(r);
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) {
            Left left = left_of(r[2 * step], r[2 * step + 1], scaling.up);
            // No token carries a later one.
            if constexpr (DELTA) UNROLL for (u32 tile = 2 * step; tile < TOKEN_TILES; tile++) add_product(carried[tile], left, stage.carry.transposed(tile, step));
            add_product(mixed, left, stage.mix.transposed(quarter(), step));
        }
        if constexpr (!DELTA) UNROLL for (u32 i = 0; i < 4 * TOKEN_TILES; i++) carried[i / 4][i % 4] = r[i / 4][i % 4] * scalars[column(i / 4, i)].carry;
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) {
            Left left = left_of(carried[2 * step], carried[2 * step + 1], DELTA ? 1.0f / LIFT : scaling.up);
            UNROLL for (u32 tile = 0; tile < STATE_TILES; tile++) add_product(added[tile], left, stage.keys.right(step, quarter() * STATE_TILES + tile));
        }
        float down = scaling.down / LIFT, decay = scalars[count - 1].decay;
        UNROLL for (u32 i = 0; i < 4 * STATE_TILES; i++) tiles[i / 4][i % 4] = decay * tiles[i / 4][i % 4] + down * added[i / 4][i % 4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            const Scalars& own = scalars[column(quarter(), i)];
            outputs[i] = own.of_query * (own.decay * outputs[i] + down * mixed[i]);
        }
    }
};

// It leaves out the first `singles` sequences. The next chunk travels from memory while the state goes through this one.
KERNEL(THREADS) scan_chunked(Scan scan, const Terms* all_terms, u32 singles, u32 sequences) {
    constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, 16 * TEAMS);
    typedef Pack<float, 2> Pair;
    AlignedShared shared;
    Exchange& exchange = *(Exchange*)(shared.pointer + 2 * Stage::BYTES);
    Parts& parts = exchange.parts[threadIdx.x / (TEAM_WARPS * WARP)];
    u32 head = blockIdx.x / HEAD_BLOCKS, first_row = blockIdx.x % HEAD_BLOCKS * 16 * TEAMS;
    FOR_EACH_SEQUENCE(index, sequences - singles) {
        // The state and its slots were written before this step began.
        Sequence sequence = scan.state[singles + index];
        StateShare state = {};
        if (sequence.before) state.for_each_pair(head, first_row, [&](float* to, u64 at) {
            Pair pair = *(const Pair*)(sequence.before + at);
            to[0] = pair.at[0], to[1] = pair.at[1];
        });
        wait_for_inputs();
        float skip = scan.skip(head);
        Tile next_values;
        auto fetch = [&](u32 at) {
            u32 first = sequence.first_token + at, count = least_of(CHUNK, sequence.tokens - at), turn = at / CHUNK % 2;
            Shared scalars = shared.start + 2 * Stage::BYTES + turn * sizeof(exchange.scalars[0]);
            Stage(shared.start + turn * Stage::BYTES).start_fetch(all_terms + first, count, head, scalars);
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 token = state.column(state.quarter(), i), row = first_row + state.row(i);
                next_values[i] = token < count && row < VALUE_DIM ? scan.value(first + token, head, row) : 0.0f;
            }
        };
        __syncthreads();  // The last sequence's stages have been read.
        fetch(0);
        for (u32 at = 0; at < sequence.tokens; at += CHUNK) {
            u32 count = least_of(CHUNK, sequence.tokens - at), turn = at / CHUNK % 2;
            Stage stage(shared.start + turn * Stage::BYTES);
            Tile values = {next_values[0], next_values[1], next_values[2], next_values[3]}, outputs;
            wait_for_copies<0>();
            __syncthreads();  // This stage has arrived. The other one and the parts have been read.
            if (at + CHUNK < sequence.tokens) fetch(at + CHUNK);
            state.recall(stage, exchange.scalars[turn], values, parts);
            __syncthreads();  // The parts have been written.
            state.advance(stage, exchange.scalars[turn], count, parts, outputs);
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 token = state.column(state.quarter(), i), row = first_row + state.row(i);
                if (token < count && row < VALUE_DIM) scan.output(sequence.first_token + at + token, head, row) = outputs[i] + skip * values[i];
            }
        }
        state.for_each_pair(head, first_row, [&](float* from, u64 at) { *(Pair*)(sequence.after + at) = {{from[0], from[1]}}; });
    }
}
