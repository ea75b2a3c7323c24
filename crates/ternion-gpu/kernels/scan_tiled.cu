// A scan over many tokens. A team keeps one row of the state in registers throughout. The block prepares TEAMS tokens
// at a time, one to a team, and the next ones travel from memory while each team takes its row through these.

constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, TEAMS), VALUE_LOADS = div_ceil(TEAMS, TEAM);

KERNEL(THREADS) scan_tiled(Scan scan, u32 sequences) {
    __shared__ Quad queries[TEAMS][QUADS][TEAM], keys[TEAMS][QUADS][TEAM];
    __shared__ Gates gates[TEAMS];
    // By token and row.
    __shared__ float values[TEAMS][TEAMS], results[TEAMS][TEAMS];
    u32 team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
    u32 head = blockIdx.x / HEAD_BLOCKS, first_row = blockIdx.x % HEAD_BLOCKS * TEAMS;
    wait_for_inputs();
    float skip = scan.skip(head);
    FOR_EACH_SEQUENCE(index, sequences) {
        Sequence sequence = scan.state[index];
        Share state = load_state(sequence, head, first_row + team);
        Token next;
        float next_values[VALUE_LOADS];
        // Tokens and rows past the end repeat the last one.
        auto fetch = [&](u32 first) {
            u32 token = sequence.first_token + least_of(first + team, sequence.tokens - 1);
            next.load(scan, token, head);
            UNROLL for (u32 i = 0; i < VALUE_LOADS; i++) next_values[i] = scan.value(token, head, least_of(first_row + i * TEAM + lane, VALUE_DIM - 1));
        };
        fetch(0);
        for (u32 first = 0; first < sequence.tokens; first += TEAMS) {
            next.prepare(scan, head);
            UNROLL for (u32 i = 0; i < QUADS; i++) queries[team][i][lane] = next.query.quads[i], keys[team][i][lane] = next.key.quads[i];
            UNROLL for (u32 i = 0; i < VALUE_LOADS; i++) if (i * TEAM + lane < TEAMS) values[team][i * TEAM + lane] = next_values[i];
            if (lane == 0) gates[team] = next.gates;
            __syncthreads();  // These tokens have been written, and the last results read.
            if (first + TEAMS < sequence.tokens) fetch(first + TEAMS);

            auto advance = [&](u32 at) {
                Token token;
                UNROLL for (u32 i = 0; i < QUADS; i++) token.query.quads[i] = queries[at][i][lane], token.key.quads[i] = keys[at][i][lane];
                token.gates = gates[at];
                return token.advance(state, values[at][team]) + skip * values[at][team];
            };
            // With no stores or branches among four tokens, the sums of one overlap the update for the next.
            u32 count = least_of(TEAMS, sequence.tokens - first), at = 0;
            _Pragma("unroll 1") for (; at + 4 <= count; at += 4) {
                float outputs[4];
                UNROLL for (u32 i = 0; i < 4; i++) outputs[i] = advance(at + i);
                if (lane == 0) UNROLL for (u32 i = 0; i < 4; i++) results[at + i][team] = outputs[i];
            }
            _Pragma("unroll 1") for (; at < count; at++) if (float output = advance(at); lane == 0) results[at][team] = output;
            __syncthreads();  // These tokens have been read, and their results written.
            for (u32 row = lane; row < TEAMS && first_row + row < VALUE_DIM && team < count; row += TEAM) {
                scan.output(sequence.first_token + first + team, head, first_row + row) = results[team][row];
            }
        }
        store_state(sequence, head, first_row + team, state);
    }
}
