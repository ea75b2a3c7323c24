// A scan over one token or a few of each sequence, which is bound by reading and writing the state. A team takes ROWS
// rows of one head, so that their loads are in flight together.

constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, TEAMS * ROWS);

DEVICE void advance(const Scan& scan, u32 token, u32 head, u32 first_row, Share (&state)[ROWS]) {
    Share query = load_head(scan.query(token, head)), key = load_head(scan.key(token, head));
    float values[ROWS], skip = scan.skip(head);
    UNROLL for (u32 i = 0; i < ROWS; i++) values[i] = scan.value(token, head, least_of(first_row + i, VALUE_DIM - 1));
    Gates gates = scan.gates(token, head);
    float squares[2] = {lane_dot(query, query), lane_dot(key, key)}, recalled[ROWS], results[ROWS];
    UNROLL for (u32 i = 0; i < ROWS; i++) recalled[i] = lane_dot(state[i], key);
    if constexpr (DELTA) team_sums(squares), team_sums(recalled);
    float of_query = DELTA ? query_factor(squares[0]) : 1.0f, of_key = DELTA ? key_factor(squares[1]) : 1.0f;
    UNROLL for (u32 i = 0; i < ROWS; i++) {
        float update = gates.strength * of_key * (DELTA ? values[i] - gates.decay * of_key * recalled[i] : values[i]);
        UNROLL for (u32 j = 0; j < 4 * QUADS; j++) state[i][j] = state[i][j] * gates.decay + update * key[j];
        results[i] = lane_dot(state[i], query);
    }
    team_sums(results);
    UNROLL for (u32 i = 0; i < ROWS; i++) {
        if (team_lane() == 0 && first_row + i < VALUE_DIM) scan.output(token, head, first_row + i) = results[i] * of_query + skip * values[i];
    }
}

KERNEL(THREADS) scan_step(Scan scan, u32 sequences) {
    u32 head = blockIdx.x / HEAD_BLOCKS, first_row = (blockIdx.x % HEAD_BLOCKS * TEAMS + team_index()) * ROWS;
    FOR_EACH_LEAD(lead, scan.state, sequences) {
        // The state and its slots were written before this step began.
        Sequence sequence = scan.state[lead];
        Share state[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) state[i] = load_state(sequence, head, first_row + i);
        wait_for_inputs();
        FOR_EACH_FROM(index, lead, scan.state, sequences) {
            if (index > lead) sequence = scan.state[index];
            for (u32 at = 0; at < sequence.tokens; at++) advance(scan, sequence.first_token + at, head, first_row, state);
            UNROLL for (u32 i = 0; i < ROWS; i++) store_state(sequence, head, first_row + i, state[i]);
        }
    }
}
