// A scan over one token or a few of each sequence, which is bound by reading and writing the state. A team takes ROWS
// rows of one head, so that their loads are in flight together.

constexpr u32 HEAD_BLOCKS = div_ceil(VALUE_DIM, TEAMS * ROWS);

KERNEL(THREADS) scan_step(Scan scan, u32 sequences) {
    u32 head = blockIdx.x / HEAD_BLOCKS, first_row = (blockIdx.x % HEAD_BLOCKS * TEAMS + threadIdx.x / TEAM) * ROWS;
    FOR_EACH_SEQUENCE(index, sequences) {
        // The state and its slots were written before this step began.
        Sequence sequence = scan.state[index];
        Share state[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) state[i] = load_state(sequence, head, first_row + i);
        wait_for_inputs();
        for (u32 at = sequence.first_token; at < sequence.first_token + sequence.tokens; at++) {
            Token token;
            token.load(scan, at, head);
            float values[ROWS], skip = scan.skip(head);
            UNROLL for (u32 i = 0; i < ROWS; i++) values[i] = scan.value(at, head, least_of(first_row + i, VALUE_DIM - 1));
            token.prepare(scan, head);
            UNROLL for (u32 i = 0; i < ROWS; i++) {
                float result = token.advance(state[i], values[i]) + skip * values[i];
                if (threadIdx.x % TEAM == 0 && first_row + i < VALUE_DIM) scan.output(at, head, first_row + i) = result;
            }
        }
        UNROLL for (u32 i = 0; i < ROWS; i++) store_state(sequence, head, first_row + i, state[i]);
    }
}
