// A scan over one token or a few of each sequence, which is bound by reading and writing the state. A team takes ROWS
// rows of one head, so that their loads are in flight together. If it LOOKS_AHEAD, the next token's are too, while it works on one.

constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, TEAMS * ROWS);

// What a team needs of a token.
struct Token {
    u32 index;
    Share query, key;
    float values[ROWS];
    RawGates gates;

    __device__ Token(const Scan& scan, u32 index, u32 head, u32 first_row)
        : index(index), query(load_head(scan.query(index, head))), key(load_head(scan.key(index, head))), gates(scan.raw_gates(index, head)) {
        UNROLL for (u32 i = 0; i < ROWS; i++) values[i] = scan.value(index, head, least_of(first_row + i, VALUE_DIM - 1));
    }
};

DEVICE void advance(const Scan& scan, const Token& token, u32 head, u32 first_row, Share (&state)[ROWS]) {
    const auto& [index, query, key, values, raw_gates] = token;
    float skip = scan.skip(head);
    Gates gates = scan.gates(raw_gates);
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
        if (team_lane() == 0 && first_row + i < VALUE_DIM) scan.output(index, head, first_row + i) = results[i] * of_query + skip * values[i];
    }
}

// Over the sequences from `lead` to `end`, which continue one another.
DEVICE void advance_looking_ahead(const Scan& scan, u64 lead, u64 end, u32 head, u32 first_row, Share (&state)[ROWS]) {
    Sequence sequence = scan.state[lead];
    Token token(scan, sequence.first_token, head, first_row);
    for (u64 index = lead, done = 1; index < end; done++) {
        // After the last token of all, it loads one that it has had.
        bool is_last = done == sequence.tokens;
        Sequence next = is_last && index + 1 < end ? scan.state[index + 1] : sequence;
        const Token present = token;
        token = Token(scan, is_last ? next.first_token : token.index + 1, head, first_row);
        advance(scan, present, head, first_row, state);
        if (!is_last) continue;
        UNROLL for (u32 i = 0; i < ROWS; i++) store_state(sequence, head, first_row + i, state[i]);
        sequence = next, index++, done = 0;
    }
}

// With more than 48 registers, its blocks would keep a chain's from starting beside them.
#if defined(LEAVES_ROOM) && !LOOKS_AHEAD && KEY_DIM <= 128
#define BOUNDS THREADS, 10
#else
#define BOUNDS THREADS
#endif

KERNEL(BOUNDS) scan_step(Scan scan, u32 sequences) {
    u32 head = blockIdx.x / HEAD_BLOCKS, first_row = (blockIdx.x % HEAD_BLOCKS * TEAMS + team_index()) * ROWS;
    FOR_EACH_LEAD(lead, scan.state, sequences) {
        // The state and its slots were written before this step began.
        Sequence sequence = scan.state[lead];
        Share state[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) state[i] = load_state(sequence, head, first_row + i);
        u64 end = scan.state.end_of_run(lead, sequences);
        wait_for_inputs();
        if (LOOKS_AHEAD) advance_looking_ahead(scan, lead, end, head, first_row, state);
        else for (u64 index = lead; index < end; index++) {
            if (index > lead) sequence = scan.state[index];
            for (u32 at = 0; at < sequence.tokens; at++) advance(scan, {scan, sequence.first_token + at, head, first_row}, head, first_row, state);
            UNROLL for (u32 i = 0; i < ROWS; i++) store_state(sequence, head, first_row + i, state[i]);
        }
    }
}
