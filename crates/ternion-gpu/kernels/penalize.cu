// Penalties and logit bias, in place. A block takes a row. Defines: NO_TOKEN, NONE_PENDING.

constexpr u32 THREADS = 512;

struct PenaltyRow {
    float repetition, frequency, presence;
    u32 first_record, records, pending;
};

struct alignas(16) TokenRecord {
    u32 token, in_output, in_prompt;
    float bias;
};

DEVICE void adjust(float* logits, const PenaltyRow& row, TokenRecord record) {
    float logit = logits[record.token] + record.bias;
    if (record.in_prompt || record.in_output) logit = logit > 0.0f ? logit / row.repetition : logit * row.repetition;
    if (record.in_output) logit -= row.frequency * record.in_output + row.presence;
    logits[record.token] = logit;
}

KERNEL(THREADS) penalize(float* all_logits, const PenaltyRow* penalties, const TokenRecord* records, const u32* sampled, u32 rows,
                         u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(index, rows) {
        float* logits = all_logits + index * vocabulary;
        PenaltyRow row = penalties[index];
        u32 pending = row.pending == NONE_PENDING ? NO_TOKEN : sampled[row.pending], pending_records = 0;
        for (u32 at = threadIdx.x; at < row.records; at += THREADS) {
            TokenRecord record = records[row.first_record + at];
            record.in_output += record.token == pending;
            pending_records += record.token == pending;
            adjust(logits, row, record);
        }
        pending_records = block_reduce(pending_records, 0u, Sum());
        if (threadIdx.x == 0 && pending_records == 0 && pending < vocabulary) adjust(logits, row, {pending, 1, 0, 0.0f});
    }
}
