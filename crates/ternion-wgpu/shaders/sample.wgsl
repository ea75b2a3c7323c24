// Filters a row's logits and, if `draws`, picks its token. Top-k and top-p each become a least key, found by search.
// Each thread keeps its four largest keys, and the search reads the row again only if the answer lies below some fifth.
// One workgroup takes the whole row, since none of several could know that it is the last to finish.
# include "logits"
# include "draw"

var<private> top: f32;
var<private> temperature: f32;
// In falling order.
var<private> contenders: vec4u;
// The largest key of the row that is no contender.
var<private> spilled: u32;

fn scaled(key: u32) -> f32 {
    let below = value_of(key) - top;
    return select(below / temperature, 0.0, below == 0.0);
}

// For each of `bounds`, the count or the mass of those of `keys` that reach it.
fn weigh_keys(keys: vec4u, bounds: vec4u, by_mass: bool) -> vec4f {
    var sums = vec4f();
    # for it in range(4)
    sums += select(vec4f(), vec4f(select(1.0, exp(scaled(keys[{{ it }}])), by_mass)), vec4u(keys[{{ it }}]) >= bounds);
    # endfor
    return sums;
}

// No bound is zero, which is the key of nothing.
fn weigh(bounds: vec4u, by_mass: bool, whole_row: bool) -> vec4f {
    var sums = select(weigh_keys(contenders, bounds, by_mass), vec4f(), whole_row);
    for (var first = thread; first < args.width && whole_row; first += 4u * THREADS) {
        sums += weigh_keys(four_keys(first), bounds, by_mass);
    }
    return team_sums(sums, THREADS);
}

// The largest key at and above which there lies `enough`, or zero.
fn least_key(enough: f32, by_mass: bool) -> u32 {
    var key = 0u;
    var whole_row = false;
    for (var attempt = 0u; attempt < 2u; attempt++) {
        key = 0u;
        for (var shift = 30u; shift < 32u; shift -= 2u) {
            let sums = weigh(key + (vec4u(1u, 2u, 3u, 3u) << vec4u(shift)), by_mass, whole_row);
            key += (u32(sums.x >= enough) + u32(sums.y >= enough) + u32(sums.z >= enough)) << shift;
        }
        whole_row = key < spilled;
        // On Metal no barrier may depend on workgroup memory, so a search that has succeeded is merely repeated.
        # if not is_metal
        if !whole_row {
            break;
        }
        # endif
    }
    return key;
}

// Finds the contenders, and returns the largest key.
fn survey() -> u32 {
    contenders = vec4u();
    var fifth = 0u;
    for (var first = thread; first < args.width; first += 4u * THREADS) {
        let keys = four_keys(first);
        # for it in range(4)
        fifth = max(fifth, min(contenders.w, keys[{{ it }}]));
        contenders = max(contenders, min(vec4u(NONE, contenders.xyz), vec4u(keys[{{ it }}])));
        # endfor
    }
    spilled = team_max(fifth, THREADS);
    return team_max(contenders.x, THREADS);
}

fn least_kept(top_key: u32) -> u32 {
    let top_k = setting(group, 1u);
    let top_p = from_bits(setting(group, 2u));
    var least = 1u;
    if top_k > 0u && top_k < args.width {
        least = least_key(f32(top_k), false);
    }
    if top_p < 1.0 {
        let mass = weigh(vec4u(least), true, least <= spilled).x;
        least = max(least, least_key(top_p * mass, true));
    }
    return min(least, top_key);
}

fn run() {
    let start = group * args.width;
    if is_greedy(group) {
        # if draws
        let best = best_of_all(own_best_after(Best(NONE, 0u)));
        if thread == 0u {
            out[group] = select(NO_TOKEN, best.token, is_sound(best.key));
        }
        # else
        for (var token = thread; token < args.width; token += THREADS) {
            out[start + token] = logit(token);
        }
        # endif
        return;
    }

    let top_key = survey();
    top = value_of(top_key);
    // A GPU's division is good only within this range.
    temperature = from_bits(clamp(setting(group, 0u), bitcast<u32>(2e-38f), bitcast<u32>(8e37f)));
    let least = least_kept(top_key);
    let min_p = from_bits(setting(group, 3u));
    let seeds = seeds_of(group);
    var best = Best(0u, NONE);
    for (var first = thread; first < args.width; first += 4u * THREADS) {
        let keys = four_keys(first);
        # for it in range(4)
        {
            let token = first + {{ it }}u * THREADS;
            let score = scaled(keys[{{ it }}]);
            let is_kept = keys[{{ it }}] >= least && exp(score) >= min_p;
            # if draws
            if is_kept {
                best = better(best, key_of(score + gumbel(seeds, token)), token);
            }
            # else
            if token < args.width {
                out[start + token] = select(nan(), select(minus_infinity(), score, is_kept), is_sound(top_key));
            }
            # endif
        }
        # endfor
    }
    # if draws
    best = best_of_all(best);
    if thread == 0u {
        out[group] = select(NO_TOKEN, best.token, is_sound(top_key));
    }
    # endif
}
