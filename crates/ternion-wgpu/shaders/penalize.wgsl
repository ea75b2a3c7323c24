// Applies a row's records to its logits.

fn penalty(word: u32) -> u32 { return penalties[group * PENALTY_WORDS + word]; }

fn adjust(token: u32, in_output: u32, in_prompt: u32, bias: f32) {
    let repetition = from_bits(penalty(0u));
    var logit = logits[group * args.width + token] + bias;
    if in_output > 0u || in_prompt > 0u {
        logit = select(logit * repetition, logit / repetition, logit > 0.0);
    }
    if in_output > 0u {
        logit -= from_bits(penalty(2u)) + from_bits(penalty(1u)) * f32(in_output);
    }
    logits[group * args.width + token] = logit;
}

fn run() {
    var pending = NONE;
    if penalty(5u) != NONE_PENDING {
        pending = sampled[penalty(5u)];
    }
    var is_recorded = 0u;
    for (var at = thread; at < penalty(4u); at += THREADS) {
        let record = records[penalty(3u) + at];
        is_recorded |= u32(record.x == pending);
        adjust(record.x, record.y + u32(record.x == pending), record.z, from_bits(record.w));
    }
    is_recorded = team_max(is_recorded, THREADS);
    if is_recorded == 0u && pending < args.width && thread == 0u {
        adjust(pending, 1u, 0u, 0.0);
    }
}
