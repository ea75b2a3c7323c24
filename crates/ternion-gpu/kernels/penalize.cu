// Penalties and logit bias, in place. A block takes a row.

KERNEL(512) penalize(float* all_logits, const PenaltyRow* penalties, const TokenRecord* records, const u32* sampled, u32 rows,
                     u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(index, rows) {
        float* logits = all_logits + index * vocabulary;
        const PenaltyRow row = penalties[index];
        row.for_each(records, sampled, vocabulary, [&](TokenRecord record) { logits[record.token] = row.applied(logits[record.token], record); });
    }
}
