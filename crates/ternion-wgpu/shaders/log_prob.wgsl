// A row's log-softmax at its target, and at its most probable tokens.
# include "logits"

fn run() {
    var own = own_best_after(Best(NONE, 0u));
    let top_key = team_max(own.key, THREADS);
    let top = value_of(top_key);
    var mass = 0.0;
    for (var token = thread; token < args.width; token += THREADS) {
        mass += exp(logit(token) - top);
    }
    // Near one, the mass has no more precision than its logarithm needs.
    let log_mass = log1p(team_sum(mass, THREADS) - 1.0);

    let start = group * (args.places + 1u);
    if thread == 0u {
        var wanted = queries[QUERY_WORDS * group];
        if wanted >= FROM_SAMPLED {
            wanted = sampled[wanted - FROM_SAMPLED];
        }
        let result = (logit(min(wanted, args.width - 1u)) - top) - log_mass;
        out[start] = select(nan(), result, wanted < args.width && is_sound(top_key));
    }

    // An unsound row is searched too, since on Metal no barrier may depend on workgroup memory.
    let count = min(queries[QUERY_WORDS * group + 1u], args.width);
    for (var place = 0u; place < args.places; place++) {
        var best = Best(0u, NO_TOKEN);
        if place < count {
            best = best_of_all(own);
            if own.token == best.token {
                own = own_best_after(Best(best.key, best.token + 1u));
            }
        }
        if thread == 0u {
            let is_found = place < count && is_sound(top_key);
            top_tokens[group * args.places + place] = select(NO_TOKEN, best.token, is_found);
            out[start + 1u + place] = select(minus_infinity(), (value_of(best.key) - top) - log_mass, is_found);
        }
    }
}
