// Elements of `q`, `k` and `v`, times the weights of their norms, and for the first two then rotated.

# for name, is_normed in [("q", q_norm), ("k", k_norm), ("v", v_norm)] if {"q": q, "k": k, "v": v}[name]
fn {{ name }}_weighted(start: u32, at: u32) -> f32 {
    return {{ name }}[start + at] {{ "* " ~ name ~ "_norm[at]" if is_normed }};
}

# if name != "v"
fn {{ name }}_rotated(token: u32, start: u32, at: u32) -> f32 {
    let own = {{ name }}_weighted(start, at);
    # if rotations
    // With no branch, so that the loads of several calls overlap.
    let pairs = args.rotated / 2u;
    let is_first = at < pairs;
    let pair = select(min(at, args.rotated - 1u) - pairs, at, is_first);
    let angle = token * args.rotated + pair;
    let other = {{ name }}_weighted(start, select(pair, pair + pairs, is_first));
    return select(own, own * rotations[angle] + select(other, -other, is_first) * rotations[angle + pairs], at < args.rotated);
    # else
    return own;
    # endif
}
# endif
# endfor
