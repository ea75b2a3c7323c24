// Rotates `q` into `out`, and appends `k` and `v` to the cache, as far as each is there. A team takes one of a token's
// `args.parts`: the query head and the key head of that number.
# include "rope"
# if v
#   include "cache"
# endif

fn run() {
    let lanes = args.lanes;
    let part = group * (THREADS / lanes) + thread / lanes;
    let is_live = part < args.rows * args.parts;
    // A team with no head still joins in the reductions.
    let token = min(part / args.parts, args.rows - 1u);
    let head = part % args.parts;

    # if q
    let q_start = (token * args.parts + head) * args.head_dim;
    let q_gain = q_inverse_root(q_start, lanes);
    for (var at = thread % lanes; at < args.head_dim && is_live; at += lanes) {
        out[q_start + at] = q_rotated(token, q_start, at) * q_gain;
    }
    # endif

    # if v
    let start = (token * args.key_heads + min(head, args.key_heads - 1u)) * args.head_dim;
    #   if k
    let k_gain = k_inverse_root(start, lanes);
    #   endif
    if is_live && head < args.key_heads {
        let slot = cache_start(token, head, positions[token]);
        for (var at = thread % lanes; at < args.head_dim; at += lanes) {
            # if k
            keys_set(slot + at, within_f16(k_rotated(token, start, at) * k_gain));
            # endif
            values_set(slot + at, within_f16(v[start + at]));
        }
    }
    # endif
}
