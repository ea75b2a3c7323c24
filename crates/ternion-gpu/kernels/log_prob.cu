// The log-probabilities of a given token and of the most probable ones. A block takes a row.
// Defines: FROM_SAMPLED, and PLACES, the most probable tokens that a row has room for.

struct Query {
    u32 target, top;
};

// The highest rank below `limit`, among this thread's logits. Every token's rank is above zero.
DEVICE u64 own_highest_below(u64 limit, const float* logits, u32 vocabulary) {
    u64 highest = 0;
    for_each_logit(logits, vocabulary, [&](u32 token, float logit) {
        u64 rank = rank_of(logit, token);
        if (rank < limit && rank > highest) highest = rank;
    });
    return highest;
}

KERNEL(THREADS) log_prob(const float* all_logits, const Query* queries, const u32* sampled, u32* top_tokens, float* all_out,
                         u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        const float* logits = all_logits + row * vocabulary;
        float* out = all_out + row * (1 + PLACES);
        Query query = queries[row];
        Best best = largest_of(logits, vocabulary);
        float total = 0.0f;
        for_each_logit(logits, vocabulary, [&](u32, float logit) { total += expf(logit - best.value); });
        float log_total = logf(block_reduce(total, 0.0f, Sum()));
        u32 known = best.token == NO_TOKEN ? 0 : vocabulary;
        if (threadIdx.x == 0) {
            u32 target = query.target & FROM_SAMPLED ? sampled[query.target - FROM_SAMPLED] : query.target;
            out[0] = target < known ? logits[target] - best.value - log_total : QUIET_NAN;
        }

        // Each thread offers its best token, and only one whose offer was taken looks for another.
        u32 count = least_of(least_of(query.top, known), PLACES);
        u64 offer = ~0ull, taken = ~0ull;
        _Pragma("unroll 1") for (u32 place = 0; place < PLACES; place++) {
            if (place < count) {
                if (offer == taken) offer = own_highest_below(taken, logits, vocabulary);
                taken = block_reduce(offer, 0ull, Higher());
            }
            if (threadIdx.x == 0) {
                top_tokens[row * PLACES + place] = place < count ? ~(u32)taken : NO_TOKEN;
                out[1 + place] = place < count ? float_of(taken >> 32) - best.value - log_total : MINUS_INFINITY;
            }
        }
    }
}
