// Heads of `q`, `k` and `v`, normalized, and for the first two then rotated.

# for name, is_normed in [("q", q_norm), ("k", k_norm), ("v", v_norm)] if {"q": q, "k": k, "v": v}[name]
// What the head at `start` is multiplied by. A team calls this together.
fn {{ name }}_inverse_root(start: u32, lanes: u32) -> f32 {
    # if is_normed
    var squares = 0.0;
    for (var at = thread % lanes; at < args.head_dim; at += lanes) {
        squares += {{ name }}[start + at] * {{ name }}[start + at];
    }
    return inverseSqrt(team_sum(squares, lanes) / f32(args.head_dim) + args.{{ name }}_eps);
    # else
    return 1.0;
    # endif
}

fn {{ name }}_weighted(start: u32, at: u32) -> f32 {
    return {{ name }}[start + at] {{ "* " ~ name ~ "_norm[at]" if is_normed }};
}

# if name != "v"
fn {{ name }}_rotated(token: u32, start: u32, at: u32) -> f32 {
    let own = {{ name }}_weighted(start, at);
    # if rotations
    let pairs = args.rotated / 2u;
    if at < args.rotated {
        let is_first = at < pairs;
        let angle = token * args.rotated + select(at - pairs, at, is_first);
        let other = {{ name }}_weighted(start, select(at - pairs, at + pairs, is_first));
        return own * rotations[angle] + select(other, -other, is_first) * rotations[angle + pairs];
    }
    # endif
    return own;
}
# endif
# endfor
