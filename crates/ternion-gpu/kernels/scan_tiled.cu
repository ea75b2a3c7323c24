// A scan over many tokens, in runs of four. Within a run, the state before it and the products among its keys and queries
// give every update and output. So a row's sums for all four tokens are independent, and it is updated once.
// `scan_terms` works out what needs no state, for all tokens at once, and `scan_tiled` then walks the runs.

constexpr u32 RUN = 4;
static_assert(TEAMS % RUN == 0);

// For one head of one token. With S the row before its run, v its value, and u the updates of the run's tokens:
//   u = strength * v - of_key * S.k - sum(earlier_keys * u)
//   output = of_query * S.q + sum(queries * u)
//   S after the run = decay * S + sum(kept * u * k)
struct alignas(16) Terms {
    float strength, of_key, of_query, kept;
    float earlier_keys[RUN - 1], decay;
    float queries[RUN];
};

// A team takes one head of one token. The grid's first axis is the heads, and then tiles of tokens.
KERNEL(THREADS) scan_terms(Scan scan, Terms* all_terms, u32 sequences) {
    u32 head = blockIdx.x % HEADS;
    wait_for_inputs();
    FOR_EACH_SEQUENCE(index, sequences) {
        Sequence sequence = scan.state[index];
        for (u32 first = blockIdx.x / HEADS * TEAMS; first < sequence.tokens; first += gridDim.x / HEADS * TEAMS) {
            // Tokens past the end repeat the last one.
            auto token_at = [&](u32 at) { return sequence.first_token + least_of(at, sequence.tokens - 1); };
            u32 at = first + team_index(), place = at % RUN, run = at - place;
            Share query = load_head(scan.query(token_at(at), head)), key = load_head(scan.key(token_at(at), head));
            Terms terms = {};
            float decays[RUN], with_key[RUN], of_run[RUN], own[2] = {lane_dot(query, query), lane_dot(key, key)};
            UNROLL for (u32 i = 0; i < RUN; i++) {
                Share other = load_head(scan.key(token_at(run + i), head));
                Gates gates = scan.gates(token_at(run + i), head);
                decays[i] = run + i < sequence.tokens ? gates.decay : 1.0f;
                terms.strength = i == place ? gates.strength : terms.strength;
                terms.queries[i] = lane_dot(other, query), with_key[i] = lane_dot(other, key), of_run[i] = lane_dot(other, other);
            }
            team_sums(terms.queries);
            if constexpr (DELTA) team_sums(with_key), team_sums(of_run), team_sums(own);
            float of_query = DELTA ? query_factor(own[0]) : 1.0f, of_key = DELTA ? key_factor(own[1]) : 1.0f;
            // Going back from the run's end: the decay after this token, and then that up to it.
            float after = 1.0f, since = 1.0f;
            UNROLL for (u32 i = RUN; i-- > 0;) {
                float reaching = DELTA ? since * key_factor(of_run[i]) : since;
                terms.queries[i] *= reaching * of_query;
                if (DELTA && i < RUN - 1) terms.earlier_keys[i] = terms.strength * with_key[i] * reaching * of_key;
                after *= i > place ? decays[i] : 1.0f;
                since *= i > place ? 1.0f : decays[i];
            }
            terms.of_key = terms.strength * since * of_key, terms.of_query = since * of_query;
            terms.kept = after * of_key, terms.decay = after * since;
            if (team_lane() == 0 && at < sequence.tokens) all_terms[(u64)token_at(at) * HEADS + head] = terms;
        }
    }
}

// What the block holds of TEAMS tokens, and of as many rows.
struct Staged {
    // The spare quads put the teams of a warp in different banks as they write.
    typedef Quad Head[QUADS * TEAM + 2];
    Head queries[TEAMS], keys[TEAMS];
    Terms terms[TEAMS];
    // By token and row.
    float values[TEAMS][TEAMS + 1], results[TEAMS][TEAMS + 1];

    static __device__ Share share(const Head& quads) {
        Share share;
        UNROLL for (u32 i = 0; i < QUADS; i++) share.quads[i] = quads[i * TEAM + team_lane()];
        return share;
    }

    // Takes this team's row through the run from token `first` on.
    __device__ void advance(Share& state, u32 first, float skip) {
        Share run_keys[RUN];
        Terms run_terms[RUN];
        float run_values[RUN], updates[RUN], outputs[RUN];
        UNROLL for (u32 i = 0; i < RUN; i++) {
            run_keys[i] = share(keys[first + i]), run_terms[i] = terms[first + i], run_values[i] = values[first + i][team_index()];
            updates[i] = lane_dot(state, run_keys[i]);
        }
        if constexpr (DELTA) team_sums(updates);
        UNROLL for (u32 i = 0; i < RUN; i++) outputs[i] = lane_dot(state, share(queries[first + i]));
        team_sums(outputs);
        UNROLL for (u32 j = 0; j < 4 * QUADS; j++) state[j] *= run_terms[0].decay;
        UNROLL for (u32 i = 0; i < RUN; i++) {
            const Terms& it = run_terms[i];
            updates[i] = it.strength * run_values[i] - (DELTA ? it.of_key * updates[i] : 0.0f);
            outputs[i] = it.of_query * outputs[i] + skip * run_values[i];
            if constexpr (DELTA) UNROLL for (u32 earlier = 0; earlier < i; earlier++) updates[i] -= it.earlier_keys[earlier] * updates[earlier];
            UNROLL for (u32 earlier = 0; earlier <= i; earlier++) outputs[i] += it.queries[earlier] * updates[earlier];
            float kept = it.kept * updates[i];
            UNROLL for (u32 j = 0; j < 4 * QUADS; j++) state[j] += kept * run_keys[i][j];
        }
        if (team_lane() == 0) UNROLL for (u32 i = 0; i < RUN; i++) results[first + i][team_index()] = outputs[i];
    }
};

// A team keeps one row of the state in registers throughout. Each also fetches one token of a tile, and the next tile
// travels from memory while the rows go through this one.
KERNEL(THREADS) scan_tiled(Scan scan, const Terms* all_terms, u32 sequences) {
    constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, TEAMS), VALUE_LOADS = div_ceil(TEAMS, TEAM), TERM_QUADS = sizeof(Terms) / sizeof(Quad);
    __shared__ Staged staged;
    u32 team = team_index(), lane = team_lane(), head = blockIdx.x / HEAD_BLOCKS, first_row = blockIdx.x % HEAD_BLOCKS * TEAMS;
    wait_for_inputs();
    float skip = scan.skip(head);
    FOR_EACH_SEQUENCE(index, sequences) {
        Sequence sequence = scan.state[index];
        Share state = load_state(sequence, head, first_row + team), query, key;
        Quad terms;
        float values[VALUE_LOADS];
        // Tokens and rows past the end repeat the last one. Such a token's terms are zero, so it changes nothing.
        auto fetch = [&](u32 first) {
            u64 token = sequence.first_token + least_of(first + team, sequence.tokens - 1);
            query = load_head(scan.query(token, head)), key = load_head(scan.key(token, head));
            terms = ((const Quad*)&all_terms[token * HEADS + head])[least_of(lane, TERM_QUADS - 1)];
            UNROLL for (u32 i = 0; i < VALUE_LOADS; i++) {
                values[i] = scan.value(token, head, least_of(first_row + i * TEAM + lane, VALUE_DIM - 1));
            }
        };
        fetch(0);
        for (u32 first = 0; first < sequence.tokens; first += TEAMS) {
            u32 count = least_of(TEAMS, sequence.tokens - first);
            UNROLL for (u32 i = 0; i < QUADS; i++) {
                staged.queries[team][i * TEAM + lane] = query.quads[i], staged.keys[team][i * TEAM + lane] = key.quads[i];
            }
            UNROLL for (u32 i = 0; i < VALUE_LOADS; i++) if (i * TEAM + lane < TEAMS) staged.values[team][i * TEAM + lane] = values[i];
            UNROLL for (float& term : terms.at) term = team < count ? term : 0.0f;
            if (lane < TERM_QUADS) ((Quad*)&staged.terms[team])[lane] = terms;
            __syncthreads();  // These tokens have been written, and the last results read.
            if (first + TEAMS < sequence.tokens) fetch(first + TEAMS);
            _Pragma("unroll 1") for (u32 run = 0; run < count; run += RUN) staged.advance(state, run, skip);
            __syncthreads();  // These tokens have been read, and their results written.
            for (u32 row = lane; row < TEAMS && first_row + row < VALUE_DIM && team < count; row += TEAM) {
                scan.output(sequence.first_token + first + team, head, first_row + row) = staged.results[team][row];
            }
        }
        store_state(sequence, head, first_row + team, state);
    }
}
