// A workgroup's row of logits. Each thread has every `THREADS`th, so that probable neighbours are spread out.

fn logit(token: u32) -> f32 { return logits[group * args.width + token]; }

// The keys of this thread's next four, with zero past the end. The loads overlap.
fn four_keys(first: u32) -> vec4u {
    let tokens = first + THREADS * vec4u(0u, 1u, 2u, 3u);
    let at = min(tokens, vec4u(args.width - 1u));
    let keys = vec4u(key_of(logit(at.x)), key_of(logit(at.y)), key_of(logit(at.z)), key_of(logit(at.w)));
    return select(vec4u(), keys, tokens < vec4u(args.width));
}

struct Best {
    key: u32,
    token: u32,
}

// The first among equals. A thread sees its tokens in order.
fn better(best: Best, key: u32, token: u32) -> Best {
    return Best(max(best.key, key), select(best.token, token, key > best.key));
}

// This thread's best of those that rank after `bound`.
fn own_best_after(bound: Best) -> Best {
    var best = Best(0u, NONE);
    for (var first = thread; first < args.width; first += 16u * THREADS) {
        let keys = array({% for it in range(4) %}four_keys(first + {{ 4 * it }}u * THREADS), {% endfor %});
        # for it in range(16)
        {
            let token = first + {{ it }}u * THREADS;
            let key = keys[{{ it // 4 }}][{{ it % 4 }}];
            best = better(best, select(0u, key, (key < bound.key) | (key == bound.key) & (token >= bound.token)), token);
        }
        # endfor
    }
    return best;
}

fn best_of_all(own: Best) -> Best {
    let key = team_max(own.key, THREADS);
    return Best(key, ~team_max(select(0u, ~own.token, own.key == key), THREADS));
}

// Whether a row with this largest logit has probabilities.
fn is_sound(top_key: u32) -> bool { return magnitude_bits(value_of(top_key)) < INFINITY_BITS; }
