// Where positions lie in the paged cache.

// The first element of a position of a key head, for the sequence that `token` is in.
fn cache_start(token: u32, head: u32, position: u32) -> u32 {
    let block = tables[table_starts[token] + position / BLOCK_TOKENS];
    return ((block * args.key_heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS) * args.head_dim;
}

# if attends
// Below any score, and finite, so that a difference of two is never NaN.
const NO_SCORE = -1e37;

// The first position that `position` attends to.
fn window_start(position: u32) -> u32 {
    return position + 1u - min(position + 1u, args.window);
}

// Which of `others` it attends to. A later position wraps around to a great distance.
fn sees(position: u32, others: vec4u) -> vec4<bool> {
    return position - others < vec4u(min(args.window, position + 1u));
}
# endif
