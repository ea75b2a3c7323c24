// Penalties and logit bias. Defines: NO_TOKEN, NONE_PENDING.

struct alignas(16) TokenRecord {
    u32 token, in_output, in_prompt;
    float bias;
};

struct PenaltyRow {
    float repetition, frequency, presence;
    u32 first_record, records, pending;

    // It keeps the order of two logits.
    __device__ float applied(float logit, TokenRecord record) const {
        logit += record.bias;
        if (record.in_prompt || record.in_output) logit = logit > 0.0f ? logit / repetition : logit * repetition;
        return record.in_output ? logit - (frequency * record.in_output + presence) : logit;
    }

    // Visits the record of each token that has one, and of the pending token. The whole block takes part.
    template <class Visit> __device__ void for_each(const TokenRecord* all_records, const u32* sampled, u32 vocabulary, Visit visit) const {
        if (records == 0 && pending == NONE_PENDING) return;
        u32 pending_token = pending == NONE_PENDING ? NO_TOKEN : sampled[pending], pending_records = 0;
        for (u32 at = threadIdx.x; at < records; at += blockDim.x) {
            TokenRecord record = all_records[first_record + at];
            record.in_output += record.token == pending_token;
            pending_records += record.token == pending_token;
            visit(record);
        }
        pending_records = block_reduce(pending_records, 0u, Sum());
        if (threadIdx.x == 0 && pending_records == 0 && pending_token < vocabulary) visit(TokenRecord{pending_token, 1, 0, 0.0f});
    }
};
