// The basic ops from logits to tokens. A block takes a row.

KERNEL(THREADS) argmax(const float* x, u32* out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        Best best = largest_of(x + row * vocabulary, vocabulary);
        if (threadIdx.x == 0) out[row] = best.token;
    }
}

KERNEL(THREADS) filter(const float* all_logits, const Settings* all_settings, float* all_out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        const float* logits = all_logits + row * vocabulary;
        float* out = all_out + row * vocabulary;
        Settings settings = all_settings[row];
        Best best = largest_of(logits, vocabulary);
        if (settings.temperature == 0.0f || best.token == NO_TOKEN) {
            bool greedy = settings.temperature == 0.0f;
            for_each_logit(logits, vocabulary, [&](u32 token, float logit) { out[token] = greedy ? logit : QUIET_NAN; });
            continue;
        }
        Kept kept(settings, best.value);
        kept.select(logits, vocabulary, settings);
        for_each_logit(logits, vocabulary, [&](u32 token, float logit) { out[token] = kept.scaled(logit); });
    }
}

KERNEL(THREADS) add_gumbel(const float* x, const Settings* all_settings, float* out, u32 rows, u32 vocabulary) {
    wait_for_inputs();
    FOR_EACH_ROW(row, rows) {
        Settings settings = all_settings[row];
        Noise noise(settings);
        for (u32 token = threadIdx.x; token < vocabulary; token += THREADS) {
            u64 at = row * vocabulary + token;
            out[at] = settings.temperature == 0.0f ? x[at] : x[at] + noise.gumbel(token);
        }
    }
}
