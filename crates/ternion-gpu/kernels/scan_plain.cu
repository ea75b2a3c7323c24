// A scan of any shape. A warp takes one row of one sequence's state, and updates it in memory.

KERNEL(WARP) scan_plain(Scan scan, u32 sequences) {
    wait_for_inputs();
    u32 head = blockIdx.x / VALUE_DIM, row = blockIdx.x % VALUE_DIM;
    auto dot = [](const float* a, const float* b) {
        float sum = 0.0f;
        for (u32 at = threadIdx.x; at < KEY_DIM; at += WARP) sum += a[at] * b[at];
        return warp_reduce(sum, Sum());
    };
    FOR_EACH_LEAD(lead, scan.state, sequences) for (u64 index = lead, end = scan.state.end_of_run(lead, sequences); index < end; index++) {
        Sequence sequence = scan.state[index];
        u64 start = (u64)blockIdx.x * KEY_DIM;
        float* state = sequence.after + start;
        for (u32 at = threadIdx.x; at < KEY_DIM; at += WARP) state[at] = sequence.before ? sequence.before[start + at] : 0.0f;
        for (u32 token = sequence.first_token; token < sequence.first_token + sequence.tokens; token++) {
            const float *q = scan.query(token, head), *k = scan.key(token, head);
            Gates gates = scan.gates(token, head);
            float v = scan.value(token, head, row), of_key = DELTA ? key_factor(dot(k, k)) : 1.0f;
            float update = gates.strength * (DELTA ? v - gates.decay * dot(state, k) * of_key : v) * of_key;
            for (u32 at = threadIdx.x; at < KEY_DIM; at += WARP) state[at] = state[at] * gates.decay + update * k[at];
            float result = dot(state, q) * (DELTA ? query_factor(dot(q, q)) : 1.0f);
            if (threadIdx.x == 0) scan.output(token, head, row) = result + scan.skip(head) * v;
        }
    }
}
